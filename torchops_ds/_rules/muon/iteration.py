"""The options of the orthogonalization, and which values they take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._checks import NON_NEGATIVE, checked, refuse

_MOST_STEPS = 99
_ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Iteration(NamedTuple):
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    matrices: str | None = None

    @classmethod
    def read(cls, owner: str, options: Mapping[str, Any]) -> "Iteration":
        given = cls(**{name: options[name] for name in cls._fields if name in options})
        three = given.ns_coefficients
        is_three = isinstance(three, tuple | list) and len(three) == 3
        if not (is_three and all(_is_number(each) and math.isfinite(each) for each in three)):
            refuse(owner, "ns_coefficients", "three finite numbers", repr(three))
        if not _is_number(given.eps):
            refuse(owner, "eps", NON_NEGATIVE.text, repr(given.eps))
        if type(given.ns_steps) is not int or not 0 <= given.ns_steps <= _MOST_STEPS:
            refuse(owner, "ns_steps", f"an integer from 0 to {_MOST_STEPS}", repr(given.ns_steps))
        if given.adjust_lr_fn not in (None, *_ADJUSTMENTS):
            expected = f"None, or one of {', '.join(map(repr, _ADJUSTMENTS))}"
            refuse(owner, "adjust_lr_fn", expected, repr(given.adjust_lr_fn))
        if given.matrices not in (None, "stacked", "flattened"):
            refuse(owner, "matrices", "None, 'stacked' or 'flattened'", repr(given.matrices))
        eps = checked(owner, "eps", float(given.eps), NON_NEGATIVE)
        return cls(
            tuple(map(float, three)), eps, given.ns_steps, given.adjust_lr_fn, given.matrices
        )

    @property
    def is_stacked(self) -> bool:
        """Whether the last two dimensions are a matrix. If not, the first has the rows of one."""
        return self.matrices == "stacked"

    def rate_factor(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        unclamped = self.adjust_lr_fn == "spectral_unclamped"
        return math.sqrt(rows / columns if unclamped else max(rows / columns, 1))
