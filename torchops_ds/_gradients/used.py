"""Stands in for a gradient that the step inside backward has used, so that late readers fail.

With None in its place, clipping, unscaling and logging would all do nothing, and say nothing.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from .. import _shards
from .._torch.autograd import current_backward_pass
from .._torch.compiler import never_traced
from .._torch.tensors import empty_subclass

aten = torch.ops.aten


class UsedGradient(torch.Tensor):
    param: Any
    """A weak reference."""
    owner: str
    used_in: list[int]
    """Its one item is the number of the pass that has used it."""

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if op is aten._foreach_zero_.default:
            for each in args[0]:
                each.zero_()
            return None
        if isinstance(first, UsedGradient) and (param := first.param()) is not None:
            is_current = _shards.local(param.grad) is first
            if op is aten.zero_.default:  # zero_grad(set_to_none=False)
                param.grad = None if is_current else param.grad
                return first
            if op is aten.detach.default:  # `.data`, and DTensor's own aliases
                return first.alias()
            if is_current and current_backward_pass() not in (-1, *first.used_in):
                # The next pass starts anew.
                if op is aten.add.Tensor:
                    return args[1].clone()
                if op is aten.add_.Tensor:
                    param.grad = _shards.spread_like(param.grad, args[1].clone())
                    return first
        _refuse(getattr(first, "owner", "step_in_backward"), str(op))

    def alias(self) -> "UsedGradient":
        with torch.inference_mode(False):
            alias = empty_subclass(UsedGradient, self, self.dtype, self.device)
        vars(alias).update(vars(self))
        return alias

    def data_ptr(self) -> NoReturn:
        _refuse(self.owner, "data_ptr()")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that {self.owner} has used and freed>"


def _refuse(owner: str, got: str) -> NoReturn:
    raise RuntimeError(
        f"{owner}: expected no use of a gradient after the step has used and freed it, got {got}. "
        "The weights have moved by the gradient as it was: not clipped, and not unscaled. To clip "
        "(with clip_grad_norm_ or max_grad_norm), to use a GradScaler or to log gradients, take a "
        "plain step(), and build the optimizer with cpu_offload=True, offload_gradients=True to "
        "keep the gradients off the device."
    )


def is_used(grad: Any) -> bool:
    return type(grad) is not torch.Tensor and type(_shards.local(grad)) is UsedGradient


class UsedGradients:
    """An optimizer's stand-ins. They hold nothing, so each parameter keeps one for all steps."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._known: dict[int, tuple[Any, torch.Tensor]] = {}
        self._marked: list[torch.Tensor] = []
        self._pass = [-1]

    def mark(self, params: Iterable[torch.Tensor]) -> None:
        """Free their gradients, and leave stand-ins."""
        self._pass[0] = current_backward_pass()
        for param in params:
            reference, stand_in = self._known.get(id(param), (None, None))
            try:
                param.grad = stand_in if reference and reference() is param else self._make(param)
            except (RuntimeError, TypeError):  # the parameter has been moved, cast or resized
                param.grad = self._make(param)
            self._marked.append(param)

    def clear(self) -> list[torch.Tensor]:
        """Put None where a stand-in still is. Returns those parameters."""
        cleared = [param for param in self._marked if is_used(param.grad)]
        for param in cleared:
            param.grad = None
        self._marked = []
        return cleared

    def _make(self, param: Any) -> torch.Tensor:
        like, key, known = _shards.local(param), id(param), weakref.ref(self)
        local = empty_subclass(UsedGradient, like, param.grad_dtype or param.dtype, like.device)
        local.param, local.owner, local.used_in = weakref.ref(param), self._owner, self._pass

        def forget(_: Any) -> None:
            if (each := known()) is not None:
                each.forget(key)

        self._known[key] = weakref.ref(param, forget), _shards.spread_like(param, local)
        return self._known[key][1]

    def forget(self, key: int) -> None:
        self._known.pop(key, None)
