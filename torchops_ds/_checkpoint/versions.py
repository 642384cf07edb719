"""A saved group's `format_version`: 1, plus marks for what a reader must not miss."""

from .._checks import refuse
from .._values import Group

FORMAT_VERSION, _NEWEST = 1, 64
_HAS_EXTRA_BITS = 1
_ASKS_FOR_NEAREST = 2
"""Without this mark, `stochastic_rounding=False` stands for the default."""
_HAS_KEY = {"matrices": 4, "row_splits": 8, "normuon_beta": 16, "cautious_decay": 32}
"""A group has these keys only if they are set, and `dcp.load` skips those that it lacks."""


def version_of(group: Group) -> int:
    rounding = group["stochastic_rounding"]
    return (
        FORMAT_VERSION
        + _HAS_EXTRA_BITS * bool(group.get("extra_weight_bits"))
        + _ASKS_FOR_NEAREST * (rounding is not None and not rounding)
        + sum(mark for key, mark in _HAS_KEY.items() if group.get(key) not in (None, False))
    )


def expect_known(owner: str, saved: Group) -> None:
    if saved.get("format_version", FORMAT_VERSION) > _NEWEST:
        expected = f"at most {_NEWEST} (upgrade torchops_ds to load this)"
        refuse(owner, "format_version", expected, saved["format_version"])


def expect_whole(owner: str, name: str, saved: Group) -> None:
    if lost := [
        key for key, mark in _HAS_KEY.items() if _has_mark(saved, mark) and key not in saved
    ]:
        expected = (
            f"the {', '.join(lost)} that it was saved with (torch.distributed.checkpoint reads "
            "only the options that an optimizer has, so build this one with the saved run's)"
        )
        refuse(owner, name, expected, "a group without")


def _has_mark(saved: Group, mark: int) -> bool:
    return bool(int(saved.get("format_version", FORMAT_VERSION)) - FORMAT_VERSION & mark)


def had_extra_bits(saved: Group) -> bool:
    return _has_mark(saved, _HAS_EXTRA_BITS)


def asked_for_nearest(saved: Group) -> bool:
    return _has_mark(saved, _ASKS_FOR_NEAREST)
