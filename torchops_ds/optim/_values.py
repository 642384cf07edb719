"""Values as people give them, from NumPy or a config library, as the ones that a group keeps."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._checks import FLOAT_DTYPES, dtype_text

Group = dict[str, Any]
Scalar = float | torch.Tensor

FORMAT_VERSION, NEWEST_FORMAT = 1, 4
"""A saved group's is 1, plus the marks below, which tell a reader what it must not miss."""
_HAS_EXTRA_BITS = 1
_ASKS_FOR_NEAREST = 2
"""Without this mark, `stochastic_rounding=False` is only what the default once was."""

_DTYPES_BY_NAME = {
    **{dtype_text(dtype): dtype for dtype in (*FLOAT_DTYPES, torch.int8)},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64},
    **{"float": torch.float32, "half": torch.float16, "double": torch.float64},
}


def plain(value: Any) -> Any:
    """The same in Python's own types, which `torch.load` accepts. Tensors stay tensors."""
    if isinstance(value, torch.Tensor | bool | bytes):
        return value
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)  # str() would give an enum's name
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [plain(item) for item in value]
        if type(value) is list and all(map(operator.is_, items, value)):
            return value  # its owner may go on to change it
        return tuple(items) if isinstance(value, tuple) else items
    return value


def named_dtype(value: Any) -> Any:
    """The dtype that a string names. Anything else is left for the checks."""
    if isinstance(value, str):
        return _DTYPES_BY_NAME.get(value.removeprefix("torch."), value)
    return value


def normalized(group: Group, names: Iterable[str]) -> Group:
    """With these entries made plain. Any others are the user's own."""
    options = {**group, **{name: plain(group[name]) for name in names if name in group}}
    options["state_dtype"] = named_dtype(options["state_dtype"])
    if options["max_grad_norm"] is None:
        options["max_grad_norm"] = 0.0
    if isinstance(options.get("betas"), torch.Tensor) and options["betas"].dim() == 1:
        options["betas"] = options["betas"].unbind()
    return options


def storable(group: Group) -> Group:
    """With `state_dtype` by name: torch.distributed.checkpoint cannot gather a torch.dtype."""
    options = normalized(group, group)
    dtype = options["state_dtype"]
    options["state_dtype"] = None if dtype is None else dtype_text(dtype)
    rounding = options["stochastic_rounding"]
    options["format_version"] = (
        FORMAT_VERSION
        + _HAS_EXTRA_BITS * bool(options.get("extra_weight_bits"))
        + _ASKS_FOR_NEAREST * (rounding is not None and not rounding)
    )
    return options


def _has_mark(saved: Group, mark: int) -> bool:
    return bool(int(saved.get("format_version", FORMAT_VERSION)) - FORMAT_VERSION & mark)


def had_extra_bits(saved: Group) -> bool:
    return _has_mark(saved, _HAS_EXTRA_BITS)


def asked_for_nearest(saved: Group) -> bool:
    return _has_mark(saved, _ASKS_FOR_NEAREST)
