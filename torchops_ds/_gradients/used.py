"""Stands in for a gradient that the step inside backward has used, so that late readers fail.

With None in its place, clipping, unscaling and logging would all do nothing, and say nothing.
"""

import threading
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _shards
from .._torch.autograd import current_backward_pass
from .._torch.compiler import never_traced
from .._torch.dispatcher import call_without_torch_function
from .places import Place, Places
from .stand_in import StandIn, call_on_real, stand_ins_in

aten = torch.ops.aten


def _message(owner: str, got: str) -> str:
    return (
        f"{owner}: expected no use of a gradient after the step has used and freed it, got {got}. "
        "The weights have moved by the gradient as it was: not clipped, and not unscaled. To clip "
        "(with clip_grad_norm_ or max_grad_norm), to use a GradScaler or to log gradients, take a "
        "plain step(), and build the optimizer with cpu_offload=True, offload_gradients=True to "
        "keep the gradients off the device."
    )


class UsedGradient(StandIn):
    no_memory = _message("step_in_backward", "a use of its memory")
    maker: "UsedGradients"
    place: Place
    is_a_shard: bool

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = list(stand_ins_in(args, kwargs := kwargs or {}))
        if any(each.backing for each in found):
            return call_on_real(op, args, kwargs)
        if op is aten._foreach_zero_.default:
            for each in args[0]:
                each.zero_()
            return None
        used = next(each for each in found if isinstance(each, UsedGradient))
        if args and args[0] is used:
            return used.serve(op, args[1:], kwargs)
        if op is aten.copy_.default and type(used) is _AmongRanks and not _in_python.is_calling:
            return args[0].zero_()  # DDP moves each gradient to a new bucket, and this one is none
        used.refuse(str(op))

    def serve(self, op: Any, others: Any, kwargs: dict[str, Any]) -> Tensor:
        """The few ops with which torch resets, converts and accumulates gradients."""
        if op is aten.zero_.default:  # zero_grad(set_to_none=False)
            return self._replace(None)
        if op is aten.detach.default:  # `.data`, and DTensor's own aliases
            return self._like(self)
        # A model is moved or cast, or a DTensor is copied with its gradient.
        if op is aten._to_copy.default or (op is aten.clone.default and self.is_a_shard):  # noqa: SLF001
            layout = op(self._on_meta(), **_without_device(kwargs))
            copy = self._like(layout, kwargs.get("device"))
            copy.backing = []
            return copy
        if op is aten.empty_like.default:
            layout = op(self._on_meta(), **_without_device(kwargs))
            return torch.empty_like(layout, device=kwargs.get("device") or self.device)
        if current_backward_pass() not in (-1, self.maker.last_pass):  # the next pass starts anew
            if op is aten.add.Tensor:
                return others[0].clone()
            if op is aten.add_.Tensor:
                return self._replace(others[0])
        self.refuse(str(op))

    def refuse(self, got: str) -> NoReturn:
        raise RuntimeError(_message(self.maker.owner, got))

    def readable(self) -> Tensor:
        return self.unwrapped() if self.backing else self.refuse("a read of its values")

    def __deepcopy__(self, memo: Any) -> Any:
        """A copy of a model has no use for it."""
        return super().__deepcopy__(memo) if self.backing else None

    def __repr__(self) -> str:  # type: ignore[override]
        if self.backing:
            return repr(self.unwrapped())
        return (
            f"<a gradient of shape {list(self.shape)} that {self.maker.owner} has used and freed>"
        )

    def _on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _like(self, layout: Tensor, device: torch.device | None = None) -> "UsedGradient":
        with torch.inference_mode(False):
            other = self.shaped(layout, layout.dtype, device or self.device)
        vars(other).update(vars(self))
        return other

    def _replace(self, values: Tensor | None) -> Tensor:
        """Give its parameter that gradient. If the optimizer is gone, it becomes that gradient."""
        param: Any = self.maker.places.at(self.place)
        if param is not None and getattr(_shards.local(param.grad), "backing", 0) is self.backing:
            param.grad = None if values is None else _shards.spread_like(param.grad, values.clone())
        else:
            real = torch.zeros_like(self._on_meta(), device=self.device)
            self.backing.append(real if values is None else real.copy_(values))
        return self


def _without_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name in ("dtype", "memory_format")}


class _InPython(threading.local):
    is_calling = False


_in_python = _InPython()


class _AmongRanks(UsedGradient):
    """One that DDP may read. It tells a call from Python from one that torch's C++ makes."""

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was, _in_python.is_calling = _in_python.is_calling, True
        try:
            return call_without_torch_function(func, types, args, kwargs or {})
        finally:
            _in_python.is_calling = was


def is_used(grad: Any) -> bool:
    if type(grad) is Tensor:
        return False
    return isinstance(local := _shards.local(grad), UsedGradient) and not local.backing


class UsedGradients:
    """An optimizer's stand-ins. They hold nothing, so each parameter keeps one for all steps."""

    def __init__(self, owner: str, places: Places) -> None:
        self.owner, self.places = owner, places
        self.last_pass = -1
        self._known: dict[Place, tuple[int, Tensor]] = {}
        self._has_marked = False

    def mark(self, params: Iterable[tuple[Place, Tensor]]) -> None:
        """Free their gradients, and leave stand-ins."""
        self.last_pass, self._has_marked = current_backward_pass(), True
        for place, param in params:
            made_for, stand_in = self._known.get(place, (0, None))
            fits = made_for == id(param) and is_used(stand_in)
            try:
                param.grad = stand_in if fits else self._make(place, param)
            except (RuntimeError, TypeError):  # the parameter has been moved, cast or resized
                param.grad = self._make(place, param)

    def clear(self) -> list[tuple[Place, Tensor]]:
        """Put None where a stand-in still is. Returns those parameters."""
        if not self._has_marked:
            return []
        cleared = [(place, param) for place, param in self.places.all() if is_used(param.grad)]
        for _, param in cleared:
            param.grad = None
        self._has_marked = False
        return cleared

    def _make(self, place: Place, param: Any) -> Tensor:
        like, is_sharded = _shards.local(param), _shards.is_sharded(param)
        kind = _AmongRanks if _shards.is_distributed() and not is_sharded else UsedGradient
        layout = torch.empty_like(like, device="meta")
        local = kind.shaped(layout, param.grad_dtype or param.dtype, like.device)
        local.backing, local.maker, local.place, local.is_a_shard = [], self, place, is_sharded
        self._known[place] = id(param), _shards.spread_like(param, local)
        return self._known[place][1]
