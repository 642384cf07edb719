"""Who refers to a tensor, and when it is swapped or dies."""

import collections
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

Counts = tuple[int, ...]


def own_counts(get: Callable[[], Any]) -> Counts:
    """The references to a tensor from Python and from C++.

    The tensor is no argument, as Python holds one once more while Dynamo runs in any thread.
    """
    tensor = get()
    return sys.getrefcount(tensor), tensor._use_count()


def counts(get: Callable[[], Any]) -> Counts:
    """Those, and then the references to its storage and to its base."""
    own, tensor = own_counts(get), get()
    if tensor.layout is not torch.strided:
        return own
    sharing = torch._C._storage_Use_Count(torch.Tensor.untyped_storage(tensor)._cdata)
    if (base := tensor._base) is None:
        return (*own, sharing, 0, 0)
    return (*own, sharing - 1, sys.getrefcount(base), base._use_count())


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor has its storage, as that and its Python object do."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def has_native_owner(param: Any) -> bool:
    """Within one of its hooks: whether more than Python and its node of autograd have it."""
    return param._use_count() > 2


class Attributes(dict[str, Any]):
    """A tensor's `__dict__` that can have weak references. Copies and pickles get a plain one."""

    def __reduce__(self) -> tuple[Any, ...]:  # `torch.load` knows this class, and not `dict`
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


def attributes_of(tensor: torch.Tensor) -> Attributes:
    """They end when the tensor does, and also when `swap_tensors` gives it other contents.

    Torch tells nobody of a swap, and drops the tensor's hooks.
    """
    if type(tensor.__dict__) is not Attributes:
        tensor.__dict__ = Attributes(tensor.__dict__)
    return tensor.__dict__  # type: ignore[return-value]
