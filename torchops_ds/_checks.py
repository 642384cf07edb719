"""The wording of errors, and the valid values of scalars."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from . import _C
from ._values import plain

NARROW_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *NARROW_DTYPES, torch.float64)


def refuse(op: str, argument: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{op}: {argument}: expected {expected}, got {got}")


def refuse_after_half_a_step(owner: str) -> NoReturn:
    raise RuntimeError(
        f"{owner}: a step began and did not end, so only part of the weights and state may have "
        "moved. Load a checkpoint of the model and of the optimizer."
    )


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


ANY, NON_NEGATIVE, RATE, POSITIVE, BOUND, STEP, FINITE, SHARE = (
    Range(*_C.ranges()[name])
    for name in ("any", "non_negative", "rate", "positive", "bound", "step", "finite", "share")
)


def checked(op: str, argument: str, value: float, valid: Range) -> float:
    """Return `value` if it is valid. A symbolic value is left to the real kernel."""
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    if not (symbolic or valid.low <= value <= valid.high or (valid.takes_nan and value != value)):
        refuse(op, argument, valid.text, number_text(value))
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_number(owner: str, name: str, value: Any, valid: Range) -> None:
    """Raise unless `value` is a valid number, or a float tensor with one element."""
    if type(value) is not float:
        value = plain(value)
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or not value.is_floating_point():
            got = f"{dtype_text(value.dtype)} of shape {shape_text(value.shape)}"
            refuse(owner, name, "a number or a one-element float tensor", got)
        if value.is_cpu:  # any other value would have to be waited for
            checked(owner, name, value.item(), valid)
    elif isinstance(value, float | int):
        checked(owner, name, float(value), valid)
    else:
        refuse(owner, name, valid.text, repr(value))


def switch(owner: str, name: str, value: Any) -> bool:
    """True or False, and no other true value: torch's classes take betas where ours take these."""
    if plain(value) not in (True, False):
        refuse(owner, name, "True or False", repr(value))
    return bool(value)
