"""The memory that an AdamWorker shares with its process. Both sides lay it out with this code."""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _C
from .._call import Call
from .._declarations import KERNELS
from .._operands import Format, Operands
from .._rules.kernels import for_fused_step
from .._state.entries import STEP

SLOTS = (0, 1)
_NONE: dict[str, Any] = {"rule": "plain_sgd", "params": []}
_ALIGNMENT = 64  # a cache line


class Spec(NamedTuple):
    """All that decides how a parameter is laid out and stepped. Its strides are dense."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    grad_dtype: torch.dtype
    kernel: str
    format: Format
    rounding_key: int


Specs = Sequence[Sequence[Spec]]
"""Group by group."""


class Mirror(NamedTuple):
    """The worker's side of one parameter."""

    spec: Spec
    param: torch.Tensor
    grads: list[torch.Tensor]
    state: dict[str, torch.Tensor]
    lent: weakref.WeakValueDictionary[str, torch.Tensor]
    """What the optimizer's `state` was last given in place of each of those."""

    def lend(self, name: str) -> torch.Tensor:
        """An alias with its own storage: sending a tensor to another process moves its storage."""
        with torch.inference_mode(False):
            alias = self.lent[name] = torch.from_dlpack(self.state[name])
        return alias

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        return tensor is self.lent.get(name) and tensor.data_ptr() == self.state[name].data_ptr()

    def evict(self, name: str) -> None:
        """Whoever still has the alias keeps its values, in memory of its own."""
        if (alias := self.lent.get(name)) is not None and self.holds(name, alias):
            with torch.inference_mode(False):
                alias.data = alias.clone()

    def operands(self, slot: int) -> Operands:
        format, step = self.spec.format, self.state["step"]
        state = [self.state[key] for key in format.keys]
        return Operands(
            format, self.param, self.grads[slot], step, state, self.param, 0, self.spec.rounding_key
        )


class SharedMemory:
    """Tensors in the file `descriptor`, which grows to hold them. Pages cost memory once touched.

    Each tensor has a storage of its own, so that saving one does not save the others.
    """

    def __init__(self, descriptor: int, specs: Specs) -> None:
        self.group_sizes = [len(group) for group in specs]
        self._file: mmap.mmap | None = None
        self._lay_out(specs)  # a dry run, for the size
        os.ftruncate(descriptor, self._end)
        self._file = mmap.mmap(descriptor, self._end)
        self._lay_out(specs)

    def groups(self, slot: int) -> list[tuple[_C.DescribedCall, int]]:
        """For each group, the call that steps it, and the address of its `wanted` flags."""
        found, first = [], 0
        for size in self.group_sizes:
            mirrors = self.mirrors[first : first + size]
            members = [mirror.operands(slot) for mirror in mirrors]
            given = for_fused_step(KERNELS[mirrors[0].spec.kernel], members) if members else _NONE
            call = Call("_check_step_", None, **given)  # each command has its own hyperparameters
            found.append((call.checked, self.wanted[slot].data_ptr() + first))
            first += size
        return found

    def apart(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy if it lies in this memory, where it could be overwritten."""
        inside = tensor.is_cpu and 0 <= tensor.data_ptr() - self.control.data_ptr() < self._end
        return tensor.clone() if inside else tensor

    def _lay_out(self, specs: Specs) -> None:
        self._end = 0
        self.control = self._take(torch.uint8, _C.zenflow_control_size())
        # For each slot and parameter: does it have a gradient there?
        self.wanted = [self._take(torch.uint8, sum(self.group_sizes)) for _ in SLOTS]
        self.mirrors = [self._mirror(spec) for group in specs for spec in group]

    def _mirror(self, spec: Spec) -> Mirror:
        def like(dtype: torch.dtype) -> torch.Tensor:
            return self._take(dtype, math.prod(spec.shape)).as_strided(spec.shape, spec.strides)

        state = {}
        for array in (STEP, *spec.format.arrays):
            shape = array.shape_beside(torch.Size(spec.shape))
            flat = self._take(array.dtype, shape.numel())
            state[array.key] = (
                flat.as_strided(shape, spec.strides) if array.is_like_param() else flat.view(shape)
            )
        grads = [like(spec.grad_dtype) for _ in SLOTS]
        return Mirror(spec, like(spec.dtype), grads, state, weakref.WeakValueDictionary())

    def _take(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        start = self._end
        self._end += -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._file is None or count == 0:
            return torch.empty(count, dtype=dtype, device="meta" if count else "cpu")
        return torch.frombuffer(self._file, dtype=dtype, count=count, offset=start)
