"""Lends the checks of csrc/ops/entries to kernels in Python, by describing their tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from . import _C, _library
from ._checks import dtype_text, refuse
from ._declarations import KERNELS, OPS
from ._torch.dispatcher import argument_defaults
from ._torch.tensors import example_values, storage_id

# A tensor without an address on the host gets one far above them, in a range for its storage.
_FIRST_ADDRESS, _STORAGE_SPACING = 1 << 60, 1 << 44


class _DecidedByData(Exception):
    """Only the real kernel can check such a size."""


def _examples(values: Sequence[Any]) -> list[Any]:
    """Not guards: checking must not make dynamic shapes static."""
    if (found := example_values(values)) is None:
        raise _DecidedByData
    return found


def describe(tensor: torch.Tensor, storages: dict[int, int] | None = None) -> _C.Described:
    """`storages` numbers those that the other tensors of a call have had."""
    layout, device = str(tensor.layout).removeprefix("torch."), tensor.device
    kind = (
        dtype_text(tensor.dtype),
        layout,
        device.type,
        -1 if device.index is None else device.index,
    )
    if tensor.layout != torch.strided:
        return _C.Described([], [], *kind, 0, False, -1, 0)
    offset, *rest = _examples([tensor.storage_offset(), *tensor.shape, *tensor.stride()])
    real = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    held = tensor.untyped_storage().nbytes() if real and (tensor.is_cpu or tensor.is_cuda) else -1
    if readable := held > 0 and tensor.is_cpu:
        address = tensor.data_ptr()
    else:
        storages = {} if storages is None else storages
        number = storages.setdefault(storage_id(tensor), len(storages))
        address = _FIRST_ADDRESS + number * _STORAGE_SPACING + offset * tensor.element_size()
    sizes, strides = rest[: tensor.dim()], rest[tensor.dim() :]
    return _C.Described(sizes, strides, *kind, address, readable, held, offset)


def expect_same_shapes(
    op: str, params: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]
) -> None:
    """Dynamo gives gradients symbolic sizes, and can guard them only once they are tied down."""
    for param, grad in zip(params, grads, strict=False):
        if param.shape != grad.shape:
            refuse(op, "grads", f"shape {param.shape} (like params)", grad.shape)


class Call:
    """The arguments of an op, checked, under the names that they have in its rule's own op."""

    def __init__(self, op: str, *arguments: Any, **options: Any) -> None:
        self.op = OPS[op]
        given = argument_defaults(_library.overload(op))
        given.update(zip(self.op.meanings, arguments, strict=False), **options)
        storages: dict[int, int] = {}

        def described(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return describe(value, storages)
            if isinstance(value, list | tuple):
                return [described(item) for item in value]
            return value if value is None or isinstance(value, str) else _examples([value])[0]

        with contextlib.suppress(_DecidedByData):
            self.checked = _C.DescribedCall(op, [*map(described, given.values())], [])
        self.values: dict[str, Any] = {
            meaning.removeprefix("!"): not given[name] if meaning[0] == "!" else given[name]
            for name, meaning in self.op.meanings.items()
        }
        self.rule = KERNELS[given["rule"]] if "rule" in given else self.op.rule
        if self.rule and self.op.action == "step" and "hyperparameters" in given:
            values = [*given["hyperparameters"], *(given.get("options") or ())]
            self.values.update({each.name: each.preset for each in self.rule.inputs})
            self.values.update(zip((each.name for each in self.rule.inputs), values, strict=False))
        grads = self.tensors("grads") or self.tensors("values")
        expect_same_shapes(op, self.tensors("params"), grads)
        self.count = len(grads)
        self.device = grads[0].device if grads else torch.device("cpu")
        wide = any(grad.dtype == torch.float64 for grad in grads)
        self.sum_dtype = torch.float64 if wide else torch.float32

    def empty_result(self) -> torch.Tensor | None:
        """What the op returns, without its values."""
        shape, dtype = [self.count], torch.float32
        if self.op.schema.endswith("()"):
            return None
        if self.rule is None:
            shape, dtype = [], self.sum_dtype
        elif self.values.get("norms_only"):
            shape, dtype = [self.count, 2], self.sum_dtype
        elif not self.rule.two_passes:  # `fused_step_` has one schema for every rule
            shape = [0]
        return torch.empty(shape, dtype=dtype, device=self.device)

    def tensors(self, name: str) -> list[torch.Tensor]:
        """A list, also where the op takes one tensor or none."""
        value = self.values.get(name)
        return [value] if isinstance(value, torch.Tensor) else value or []
