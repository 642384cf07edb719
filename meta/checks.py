"""The wording of errors, and the valid values of scalars (as in csrc/ops/common/ranges.cpp)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch


def refuse(op: str, argument: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{op}: {argument}: expected {expected}, got {got}")


def number_text(value: float) -> str:
    return f"{value:.9g}"


def shape_text(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Range(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


ANY = Range("a number", lambda value: True)
NON_NEGATIVE = Range("a finite number >= 0", lambda value: 0 <= value < math.inf)
# A schedule that ends at 0 can miss it by a rounding error, which counts as 0.
LOWEST_RATE = -1e-12
RATE = Range(NON_NEGATIVE.text, lambda value: LOWEST_RATE <= value < math.inf)
POSITIVE = Range("a finite number > 0", lambda value: 0 < value < math.inf)
BOUND = Range("a number >= 0", lambda value: value >= 0)
BETA = Range("a number in [0, 1)", lambda value: 0 <= value < 1)
STEP = Range("an integer >= 1", lambda value: value >= 1)
SWITCH = Range("0 or 1", lambda value: value in (0, 1))


def checked(op: str, argument: str, value: float, valid: Range) -> float:
    """Return `value` if it is valid. A symbolic value is left to the real kernel."""
    if not isinstance(value, torch.SymInt | torch.SymFloat) and not valid.holds(value):
        refuse(op, argument, valid.text, number_text(value))
    return value


def check_ratio_bounds(op: str, max_coeff: float, min_coeff: float) -> None:
    checked(op, "max_coeff", max_coeff, BOUND)
    checked(op, "min_coeff", min_coeff, NON_NEGATIVE)
    if min_coeff > max_coeff:
        expected = f"at most max_coeff ({number_text(max_coeff)})"
        refuse(op, "min_coeff", expected, number_text(min_coeff))
