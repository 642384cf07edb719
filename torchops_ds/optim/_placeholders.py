"""Tells a checkpoint's arrays from those of ours that torch.distributed.checkpoint mixes in.

It loads by filling a `state_dict` of the new optimizer. If the checkpoint is in another encoding,
what reaches `load_state_dict` can have arrays that nothing was read into.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from .. import _torch_internals as internals
from .._checks import refuse
from . import _encoding, _shards
from ._encoding import CODES, EXTRAS, LOW_BITS, MASTER, codes_names
from ._family import Family
from ._values import Group, had_extra_bits

_THE_SAME_ENCODING = (
    "a checkpoint in this optimizer's encoding (build it with the saved state_dtype, "
    "master_weights and extra_weight_bits, and convert after the load)"
)


def is_live(saved: Any, live: Any) -> bool:
    """Whether an array of a state dict is the optimizer's own memory."""
    if not (torch.is_tensor(saved) and torch.is_tensor(live)):
        return False
    saved, live = _shards.local(saved), _shards.local(live)
    return saved.numel() > 0 and saved.data_ptr() == live.data_ptr()


def refuse_unfilled(owner: str, name: str) -> NoReturn:
    refuse(owner, "state_dict", _THE_SAME_ENCODING, f"one that had nothing for {name!r}")


def drop(owner: str, saved: dict[str, Any], live: Mapping[str, Any], family: Family) -> None:
    """With `full_state_dict`, torch adds our own arrays to those of the checkpoint."""
    for encodings in [*((name, *codes_names(name)) for name in family.states), LOW_BITS]:
        found = [name for name in encodings if name in saved]
        if len(found) < 2:
            continue
        if internals.is_loading_a_broadcast():
            _refuse_a_broadcast(owner, next(name for name in found if name not in live))
        for name in found:
            if name in live:
                del saved[name]
    more = [name for name in LOW_BITS if name in saved and name not in live]
    if more and internals.is_loading_a_broadcast():
        _refuse_a_broadcast(owner, more[0])


def _refuse_a_broadcast(owner: str, name: str) -> NoReturn:
    """The other ranks have got only the arrays that they have a place for."""
    expected = "this optimizer's encoding with broadcast_from_rank0 (convert without it)"
    refuse(owner, "state_dict", expected, name)


def expect_filled(
    owner: str, saved: Mapping[str, Any], live: Mapping[str, Any], saved_group: Group
) -> None:
    """With `allow_partial_load`, our arrays stay as they were, beside the checkpoint's options."""
    if "format_version" not in saved_group or "state_dtype" not in saved_group:
        return
    for name, array in saved.items():
        is_an_array = name != "step" and is_live(array, live.get(name))
        if is_an_array and not _could_have_been_saved(name, saved_group):
            refuse_unfilled(owner, name)


def _could_have_been_saved(name: str, group: Group) -> bool:
    if name == MASTER:
        return not had_extra_bits(group)
    if name in EXTRAS.values():
        bits = group.get("extra_weight_bits") if had_extra_bits(group) else None
        return not group["master_weights"] and (bits is None or name == EXTRAS.get(bits))
    is_a_state = _encoding.state_of(name) in _encoding.STATES_OF_ALL_RULES
    return not is_a_state or name.endswith(CODES) == _encoding.has_codes(group)


def expect_no_gaps(owner: str, where: str, saved: Mapping[str, Any], family: Family) -> None:
    """With flattened keys, torch gives an empty dict for each of our arrays that it did not find."""
    for name in _encoding.names_of(family.states):
        if isinstance(saved.get(name), Mapping) and not saved[name]:
            refuse(owner, where, _THE_SAME_ENCODING, f"one that had nothing for {name!r}")
