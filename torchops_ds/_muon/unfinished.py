"""Remembers steps that stopped between Muon's passes, as for want of memory for the products.

A momentum has then moved without its weight. The mark goes on the step counts, which are all that
an op and an optimizer both know, and ends with them when a checkpoint is loaded.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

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
        raise RuntimeError(
            f"{owner}: a step began and did not end, so only part of the weights and state may "
            "have moved. Load a checkpoint of the model and of the optimizer."
        )


def forget(counts: Iterable[torch.Tensor]) -> None:
    _marked.difference_update(count.untyped_storage() for count in counts)
