"""Values as people give them, from NumPy or a config library, as the ones that a group keeps."""

import ast
import contextlib
import numbers
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""
Scalar = float | torch.Tensor

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS.update(dict.fromkeys(["none", "null"]))  # type: ignore[arg-type]


def from_text(value: Any) -> Any:
    """A number, a switch or a list of those, from a config that has left it a string.

    Any other value comes back as it is, for the checks to judge.
    """
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = [*map(from_text, value)]
        return value if all(map(operator.is_, items, value)) else tuple(items)
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    for parse in (int, float, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError):
            parsed = parse(value.strip())
            return parsed if isinstance(parsed, int | float | tuple | list) else value
    return value


def from_texts(keywords: Mapping[str, Any], textual: Collection[str]) -> dict[str, Any]:
    """Those that are `textual` stay as they are, but "None" names no folder."""
    parsed = {name: x if name in textual else from_text(x) for name, x in keywords.items()}
    is_unset = isinstance(folder := parsed.get("swap_dir"), str) and from_text(folder) is None
    return {**parsed, "swap_dir": None} if is_unset else parsed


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
