"""Checks the tensors of one op call: the twin of csrc/ops/entries/call.cpp, word for word."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import checks
from .checks import dtype_text, refuse, shape_text
from .overlap import Use, check_overlap

NARROW_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *NARROW_DTYPES, torch.float64)
_SCALAR_DTYPES = (torch.float32, torch.float64)
_FLAG_DTYPES = (*_SCALAR_DTYPES, torch.int32, torch.int64, torch.uint8, torch.bool)

Scalar = float | torch.Tensor
"""A number that the host knows, or a one-element tensor whose value it must not wait for."""

Operands = tuple[str, torch.Tensor | Sequence[torch.Tensor]]
"""The name of an argument, and its tensor or list of tensors."""


@dataclass
class Slot:
    """One parameter with its gradient and state."""

    param: torch.Tensor
    grad: torch.Tensor
    moments: list[torch.Tensor]
    step: torch.Tensor | None = None
    master: torch.Tensor | None = None
    copy: torch.Tensor | None = None
    rounding_key: int | None = None


def _items(operands: Operands) -> list[tuple[str, torch.Tensor]]:
    name, tensors = operands
    if isinstance(tensors, torch.Tensor):
        return [(name, tensors)]
    return [(f"{name}[{index}]", tensor) for index, tensor in enumerate(tensors)]


def _choices(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = map(dtype_text, dtypes)
    return f"{', '.join(others)} or {last}" if others else last


class Call:
    def __init__(
        self,
        op: str,
        grads: Operands,
        params: Operands | None = None,
        moments: Sequence[Operands] = (),
        steps: Sequence[torch.Tensor] | None = None,
        masters: Sequence[torch.Tensor] | None = None,
        copy: tuple[str, torch.Tensor] | None = None,
        rounding_keys: Sequence[int] | None = None,
    ) -> None:
        self.op = op
        self.slots: list[Slot] = []
        self._uses: list[Use] = []
        leads, grad_items = _items(params or grads), _items(grads)
        moment_items = [_items(operands) for operands in moments]
        lengths = [(grads[0], grad_items)]
        lengths += [(name, items) for (name, _), items in zip(moments, moment_items, strict=True)]
        for name, values in (*lengths, ("steps", steps), ("rounding_keys", rounding_keys)):
            self._expect_length(name, values, len(leads), f"like {(params or grads)[0]}")
        narrow = sum(tensor.dtype in NARROW_DTYPES for _, tensor in leads)
        self._expect_length("master_params", masters, narrow, "one for each 16-bit parameter")

        self._first = leads[0][0] if leads else None
        self.device = leads[0][1].device if leads else torch.device("cpu")
        unused_masters = iter(_items(("master_params", masters or [])))
        for index, lead in enumerate(leads):
            param = self._floating(*lead, written=params is not None)
            grad = self._companion(lead, *grad_items[index], written=False) if params else param
            slot = Slot(param, grad, [self._companion(lead, *m[index]) for m in moment_items])
            if masters is not None and param.dtype in NARROW_DTYPES:
                name, master = next(unused_masters)
                slot.master = self._companion(lead, name, master)
                self._expect_dtype(name, master, [torch.float32])
            elif copy is not None and copy[1].numel() > 0:
                slot.copy = self._companion(lead, *copy)
            elif copy is not None:
                self._expect_device(*copy, or_cpu=True)
            if rounding_keys is not None:
                slot.rounding_key = rounding_keys[index]
            if steps is not None:
                slot.step = self._step_count(f"steps[{index}]", steps[index])
            self.slots.append(slot)

    @property
    def norm_dtype(self) -> torch.dtype:
        wide = any(slot.grad.dtype == torch.float64 for slot in self.slots)
        return torch.float64 if wide else torch.float32

    def number(self, name: str, value: float, valid: checks.Range) -> float:
        return checks.checked(self.op, name, value, valid)

    def scalar(
        self,
        name: str,
        tensor: torch.Tensor,
        valid: checks.Range,
        dtypes: Sequence[torch.dtype] = _SCALAR_DTYPES,
    ) -> Scalar:
        self._expect_device(name, tensor, or_cpu=True)
        self._expect_dtype(name, tensor, dtypes)
        self._expect_one_element(name, tensor)
        if tensor.device == self.device:
            self._uses.append(Use(name, tensor, False))
        if type(tensor) is torch.Tensor and tensor.is_cpu:  # not a fake
            return self.number(name, float(tensor.item()), valid)
        return tensor

    def flag(self, name: str, tensor: torch.Tensor) -> Scalar:
        # DeepSpeed makes its flag on the current GPU, wherever the parameters are.
        if tensor.device.type == self.device.type and tensor.numel() == 1:
            tensor = tensor.to(self.device)
        return self.scalar(name, tensor, checks.ANY, _FLAG_DTYPES)

    def norms(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._expect_device(name, tensor, or_cpu=not self.slots)
        self._expect_dtype(name, tensor, [self.norm_dtype])
        shape = (len(self.slots), 2)
        if tensor.shape != shape or not tensor.is_contiguous():
            expected = f"a contiguous tensor of shape {shape_text(shape)}"
            refuse(self.op, name, expected, f"shape {shape_text(tensor.shape)}")
        self._uses.append(Use(name, tensor, False))
        return tensor

    def finish(self) -> None:
        """End the checks, after every other argument has been taken."""
        check_overlap(self.op, self._uses)

    def _expect_length(self, name: str, values: Sequence | None, length: int, why: str) -> None:
        if values is not None and len(values) != length:
            refuse(self.op, name, f"length {length} ({why})", len(values))

    def _expect_device(self, name: str, tensor: torch.Tensor, or_cpu: bool = False) -> None:
        if tensor.layout != torch.strided:
            refuse(self.op, name, "a dense tensor", str(tensor.layout).removeprefix("torch."))
        if or_cpu and (tensor.device.type == "cpu" or self._first is None):
            return
        if tensor.device != self.device:
            refuse(self.op, name, f"device {self.device} (like {self._first})", tensor.device)

    def _expect_dtype(
        self, name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype], why: str = ""
    ) -> None:
        if tensor.dtype not in dtypes:
            refuse(self.op, name, _choices(dtypes) + why, dtype_text(tensor.dtype))

    def _expect_one_element(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.numel() != 1:
            refuse(self.op, name, "one element", f"shape {shape_text(tensor.shape)}")

    def _floating(self, name: str, tensor: torch.Tensor, written: bool) -> torch.Tensor:
        self._expect_device(name, tensor)
        self._expect_dtype(name, tensor, FLOAT_DTYPES)
        self._uses.append(Use(name, tensor, written))
        return tensor

    def _companion(
        self, lead: tuple[str, torch.Tensor], name: str, tensor: torch.Tensor, written: bool = True
    ) -> torch.Tensor:
        like, param = f" (like {lead[0]})", lead[1]
        self._floating(name, tensor, written)
        dtypes = FLOAT_DTYPES[-1:] if param.dtype == torch.float64 else FLOAT_DTYPES[:-1]
        self._expect_dtype(name, tensor, dtypes, like)
        if tensor.shape != param.shape:
            expected = f"shape {shape_text(param.shape)}{like}"
            refuse(self.op, name, expected, shape_text(tensor.shape))
        return tensor

    def _step_count(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._expect_device(name, tensor)
        self._expect_dtype(name, tensor, [torch.float32])
        self._expect_one_element(name, tensor)
        self._uses.append(Use(name, tensor, True))
        return tensor
