"""Remembers the gradients that one optimizer's step inside backward has left for another's.

In a GAN, the generator's pass goes through the critic. A plain loop drops those gradients with
`zero_grad()`, while a loop that accumulates wants them, and the critic's block cannot tell which.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .. import _shards
from .used import is_used

_left_by: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()


def _storage(param: torch.Tensor) -> Any:
    grad = _shards.local(param.grad)
    is_dense = grad is not None and grad.layout is torch.strided and not is_used(grad)
    return grad.untyped_storage() if is_dense else None


def note(owner: str, others: Iterable[torch.Tensor]) -> None:
    for storage in map(_storage, others):
        if storage is not None:
            _left_by[storage] = owner


def forget(params: Iterable[torch.Tensor]) -> None:
    for storage in map(_storage, params if _left_by else ()):
        if storage is not None:
            _left_by.pop(storage, None)


def expect_none(owner: str, params: Iterable[torch.Tensor]) -> None:
    for param in params if _left_by else ():
        storage = _storage(param)
        if storage is not None and storage in _left_by and _shards.local(param.grad).any():
            raise RuntimeError(
                f"{owner}: expected no gradients from another optimizer's block, got some that "
                f"{_left_by[storage]} has left. To drop them, as a GAN does, call zero_grad() on "
                "this optimizer before its block. To add to them, take a plain step()."
            )
