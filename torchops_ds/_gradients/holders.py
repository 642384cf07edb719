"""Tells by reference counts whether anyone else holds a gradient.

See Note [One rule for gradients]. The counts of a tensor that nobody else holds differ between
releases of Python and of torch, so they are measured on a probe.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _shards
from .._torch import references
from .._torch.autograd import is_accumulating, post_accumulate_hooks, register_post_accumulate_hook
from .._torch.compiler import never_traced
from .._torch.dispatcher import unintercepted
from .._torch.references import Counts
from .._torch.tensors import empty_subclass, version

Take = Callable[[torch.Tensor, bool], None]
"""Gets a parameter whose gradient is complete, and whether anyone else holds that."""


def _exceed(counts: Counts, usual: Counts) -> bool:
    return any(map(operator.gt, counts, usual))


def _counts_of_grad(param: Any) -> Counts:
    whole = references.counts(lambda: param.grad)
    if _shards.is_sharded(param.grad):
        return references.counts(lambda: _shards.local(param.grad)) + whole
    return whole


def _probe() -> torch.Tensor:
    return torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)


@functools.cache
def _usual_in_grad() -> Counts:
    with torch.inference_mode(False), unintercepted():
        (param := _probe()).grad = torch.zeros(1, dtype=torch.float32, device="cpu")[None]
        return _counts_of_grad(param)


@functools.cache
def usual_in_accumulation() -> Counts:
    """Those of `args[1]` in `__torch_dispatch__`, as autograd adds a gradient to `.grad`."""
    seen = []

    class Probe(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            seen.append(references.counts(lambda: args[1]))
            return args[0]

    with torch.inference_mode(False), torch.enable_grad(), unintercepted():
        param = _probe()
        param.grad = empty_subclass(Probe, param, param.dtype, param.device)
        (param.t() * 2).sum().backward()
    return seen[-1]


def is_only_autograds(counts: Counts) -> bool:
    return not _exceed(counts, usual_in_accumulation())


def is_reduced_later(param: torch.Tensor) -> bool:
    """Whether DDP's reducer, or something like it, has the parameter. Ask within its hook."""
    may_be = _shards.is_distributed() and not _shards.is_sharded(param)
    return may_be and references.has_native_owner(param)


class GradientHook:
    """A parameter's post-accumulate hook, which calls `take`."""

    __slots__ = ("_before", "_handles", "_take")  # each pass inside backward makes one for each

    def __init__(self, param: torch.Tensor, take: Take) -> None:
        self._take = take
        self._before: Counts | None = None
        older = post_accumulate_hooks(param)
        has_older = older and not all(type(each) is GradientHook for each in older)
        self._handles = [register_post_accumulate_hook(param, self)]
        if has_older:
            self._handles.append(register_post_accumulate_hook(param, self._note, first=True))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @never_traced
    def __call__(self, param: torch.Tensor) -> None:
        if param.grad is not None:
            self._take(param, self._is_held(param))

    @never_traced
    def _note(self, param: torch.Tensor) -> None:
        self._before = None if param.grad is None else _counts_of_grad(param)

    def _is_held(self, param: Any) -> bool:
        before, self._before = self._before, None
        if before is not None and _exceed(_counts_of_grad(param), before):
            return True  # by one of the older hooks, or by a collective that it has started
        if _shards.is_sharded(param):
            return False
        # A new gradient may share its storage with others, as those of an LSTM do. One that lies in
        # somebody's flat buffer has been added to in place.
        count = references.counts if version(param.grad) else references.own_counts
        # Whoever calls the hooks by hand, as FSDP2 does, holds it for as long as they run.
        return _exceed(count(lambda: param.grad), _usual_in_grad()) and is_accumulating()
