"""The wording of errors, and the valid values of scalars."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch

from . import _C

NARROW_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *NARROW_DTYPES, torch.float64)


def refuse(op: str, argument: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{op}: {argument}: expected {expected}, got {got}")


@contextlib.contextmanager
def refusing_as(caller: str) -> Iterator[None]:
    """A private op's refusals get the name of what the user has called."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{caller}: {str(error).partition(': ')[2]}") from None


def number_text(value: float) -> str:
    return f"{value:.9g}"


def shape_text(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Range(NamedTuple):
    """One of csrc/ops/common/ranges.h."""

    text: str
    low: float
    high: float
    takes_nan: bool = False


ANY, NON_NEGATIVE, RATE, POSITIVE, BOUND, STEP = (
    Range(*_C.ranges()[name])
    for name in ("any", "non_negative", "rate", "positive", "bound", "step")
)


def checked(op: str, argument: str, value: float, valid: Range) -> float:
    """Return `value` if it is valid. A symbolic value is left to the real kernel."""
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    if not (symbolic or valid.low <= value <= valid.high or (valid.takes_nan and value != value)):
        refuse(op, argument, valid.text, number_text(value))
    return value
