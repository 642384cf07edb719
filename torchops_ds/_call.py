"""Lends the checks of csrc/ops/entries to kernels in Python, by describing their tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from . import _C, _library
from ._checks import dtype_text, refuse
from ._declarations import LIST_OPS, LIST_STEP, OPS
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
        """For `_list_step_`, this becomes the op whose work it does."""
        self._is_list_step = op == LIST_STEP
        given = argument_defaults(_library.overload(op))
        given.update(zip(self.op.meanings, arguments, strict=False), **options)
        storages: dict[int, int] = {}

        def described(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return describe(value, storages)
            if isinstance(value, list | tuple):
                return [described(item) for item in value]
            return None if value is None else _examples([value])[0]

        with contextlib.suppress(_DecidedByData):
            _C.check_call(op, [described(value) for value in given.values()])
        self.values: dict[str, Any] = {
            meaning.removeprefix("!"): not given[name] if meaning[0] == "!" else given[name]
            for name, meaning in self.op.meanings.items()
        }
        grads = self.tensors("grads")
        if self._is_list_step:
            self._name_as_in_its_op(len(grads))
        expect_same_shapes(op, self.tensors("params"), grads)
        self.count = len(grads)
        self.device = grads[0].device if grads else torch.device("cpu")
        wide = any(grad.dtype == torch.float64 for grad in grads)
        self.sum_dtype = torch.float64 if wide else torch.float32

    def _name_as_in_its_op(self, count: int) -> None:
        self.op, values = OPS[LIST_OPS[self.values["op"]]], self.values
        assert self.op.rule is not None
        for number, name in enumerate(self.op.rule.states):
            values[f"{name}s"] = values["states"][number * count : (number + 1) * count]
        names = [each.name for each in self.op.rule.inputs]
        values.update(zip(names, [*values["scalars"], *values["numbers"]], strict=True))

    def no_result(self) -> torch.Tensor | None:
        """`_list_step_` has one schema for every rule, so it always returns a tensor."""
        return (
            torch.empty(0, dtype=torch.float32, device=self.device) if self._is_list_step else None
        )

    def tensors(self, name: str) -> list[torch.Tensor]:
        """A list, also where the op takes one tensor or none."""
        value = self.values.get(name)
        return [value] if isinstance(value, torch.Tensor) else value or []
