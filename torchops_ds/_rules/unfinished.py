"""Remembers steps that stopped halfway, as for want of a workspace, or in a user's `update`.

Some state has then moved without the rest. The mark goes on the step counts, which are all that
an op and an optimizer both know, and ends with them when a checkpoint is loaded.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

from .._checks import refuse_after_half_a_step

_marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@contextlib.contextmanager
def marking_on_failure(counts: Sequence[torch.Tensor]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _marked.update(count.untyped_storage() for count in counts)
        raise


def expect_none(owner: str, counts: Iterable[torch.Tensor]) -> None:
    if _marked and any(count.untyped_storage() in _marked for count in counts):
        refuse_after_half_a_step(owner)


def forget(counts: Iterable[torch.Tensor]) -> None:
    _marked.difference_update(count.untyped_storage() for count in counts)
