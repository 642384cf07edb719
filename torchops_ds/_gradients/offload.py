"""`offload_gradients=True`: hooks that send each gradient to the host, and leave a stand-in."""

import functools
import weakref
from typing import Any

import torch

from .. import _shards
from .._tensors import is_trained
from .._torch.references import attributes_of
from . import holders
from .mover import HostMemory, HostSum, Mover
from .on_host import HostGradient
from .places import Place, Places
from .stand_in import StandIn


class _Sender:
    """One parameter's. It keeps the host's memory from step to step, as new pages are slow."""

    def __init__(self, mover: Mover, places: Places, place: Place) -> None:
        self.place, self._mover, self._places = place, mover, places
        self._memory: HostMemory | None = None
        self._layout: Any = None
        self._last_sum: Any = lambda: None

    def take(self, param: torch.Tensor, is_held: bool) -> None:
        whole: Any = param.grad
        grad = whole if type(whole) is torch.Tensor else _shards.local(whole)
        if isinstance(whole, StandIn) and whole.backing and not is_held:
            param.grad = whole.unwrapped()  # the next pass sees who holds that
        # Later passes add to the stand-in. A gradient with a graph of its own must keep that.
        if type(grad) is not torch.Tensor or grad.is_sparse or grad.requires_grad or grad.is_meta:
            return
        # DeepSpeed's ZeRO puts tensors of its own into the groups, and reduces the model's.
        if is_held or holders.is_reduced_later(param) or not self._places.has(param, self.place):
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


class _Followed:
    def __init__(self, attributes: weakref.ref[Any], sender: _Sender) -> None:
        self.attributes, self.sender = attributes, sender
        self.hook: holders.GradientHook | None = None

    def unhook(self) -> None:
        if self.hook is not None:
            self.hook.remove()
            self.hook = None


class GradientOffload:
    def __init__(self, budget: int, places: Places) -> None:
        holders.usual_in_accumulation()  # which takes a backward pass of its own
        self._mover, self._places = Mover(budget), places
        self._followed: dict[int, _Followed] = {}
        """By the parameters' ids."""
        self._is_closed = False
        weakref.finalize(self, _unhook, self._followed).atexit = False

    def follow(self) -> None:
        """Hook the optimizer's parameters that are trained, and no others."""
        gone = set(self._followed)
        for place, param in () if self._is_closed else self._places.all():
            self._follow(place, param)
            gone.discard(id(param))
        _unhook({key: each for key in gone if (each := self._followed.pop(key, None))})

    def close(self) -> None:
        self._is_closed = True
        _unhook(self._followed)
        self._mover.close()

    def renew(self, key: int) -> None:
        """A parameter has been swapped, or has died. Follow the one that is in its place now."""
        if (old := self._followed.pop(key, None)) is not None:
            old.unhook()
            if (param := self._places.at(old.sender.place)) is not None:
                self._follow(old.sender.place, param)

    def _follow(self, place: Place, param: torch.Tensor) -> None:
        known = self._followed.get(id(param))
        if known is None or known.attributes() is not param.__dict__:
            if known is not None:
                known.unhook()
            on_end = functools.partial(_renew, weakref.ref(self), id(param))
            sender = _Sender(self._mover, self._places, place)
            known = _Followed(weakref.ref(attributes_of(param), on_end), sender)
            self._followed[id(param)] = known
        known.sender.place = place
        if known.hook is None and is_trained(param) and param.is_leaf:
            known.hook = holders.GradientHook(param, known.sender.take)


def _renew(offload: weakref.ref[GradientOffload], key: int, _: Any) -> None:
    if (each := offload()) is not None:
        each.renew(key)


def _unhook(followed: dict[int, _Followed]) -> None:
    while followed:
        followed.popitem()[1].unhook()
