"""`offload_gradients=True`: hooks that send each gradient to the host, and leave a stand-in."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .. import _shards
from .._tensors import is_trained
from .._torch.compiler import never_traced
from .mover import HostMemory, HostSum, Mover
from .on_host import HostGradient


class _Hook:
    """One parameter's. It keeps the host's memory from step to step, as new pages are slow."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._memory: HostMemory | None = None
        self._layout: Any = None
        self._last_sum: Any = lambda: None

    @never_traced
    def __call__(self, param: torch.Tensor) -> None:
        whole: Any = param.grad
        grad = whole if type(whole) is torch.Tensor else _shards.local(whole)
        # Later passes add to the stand-in. A gradient with a graph of its own must keep that.
        if type(grad) is not torch.Tensor or grad.is_sparse or grad.requires_grad or grad.is_meta:
            return
        layout = grad.shape, grad.stride(), grad.dtype
        if self._memory is None or layout != self._layout or self._last_sum() is not None:
            self._memory = None  # first, to make room
            self._memory, self._layout = HostMemory(grad), layout
        total = HostSum(self._memory, self._mover)
        self._last_sum = weakref.ref(total)  # while the user holds a stand-in, its values stay
        self._mover.add(total, grad, is_first=True)
        stand_in = HostGradient.of(total, self._memory.shaped, grad)
        param.grad = stand_in if grad is whole else _shards.spread_like(whole, stand_in)


class GradientOffload:
    def __init__(self, budget: int) -> None:
        self._mover = Mover(budget)
        self._handles: dict[torch.Tensor, Any] = {}
        weakref.finalize(self, _remove, self._handles).atexit = False

    def follow(self, params: Iterable[torch.Tensor]) -> None:
        """Hook those of these parameters that are trained, and no others."""
        wanted = {param for param in params if is_trained(param) and param.is_leaf}
        for param in self._handles.keys() - wanted:
            self._handles.pop(param).remove()
        for param in wanted - self._handles.keys():
            self._handles[param] = param.register_post_accumulate_grad_hook(_Hook(self._mover))

    def close(self) -> None:
        _remove(self._handles)
        self._mover.close()


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()
