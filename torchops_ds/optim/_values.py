"""Values as people give them, from NumPy or a config library, as the ones that a group keeps."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._checks import FLOAT_DTYPES, dtype_text

Group = dict[str, Any]

FORMAT_VERSION = 1
FORMAT_WITH_EXTRA_BITS = 2
"""So that a reader which has no place for them can tell."""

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
    if options.get("extra_weight_bits"):
        options["format_version"] = FORMAT_WITH_EXTRA_BITS
    return options
