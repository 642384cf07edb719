"""The work that a store is given, and how it may be cut into parts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from .._tensors import row_major_blocks


class Part(NamedTuple):
    """A run of the elements of one of a task's members."""

    member: int
    position: int
    """Where the run starts, in the order in which the member's arrays lie."""
    last: bool
    tensors: list[torch.Tensor]
    arrays: list[torch.Tensor]


class Task(Protocol):
    """Work on several members. Each has tensors (a weight, which is written, and a gradient) that
    lie on its device, and arrays of the same shape that lie in the store."""

    needs_whole_members: bool
    runs_on_the_device: bool
    """Whether a store that offloads leaves its tensors where they are."""
    block: int
    """If it is over 1, the arrays are row-major, and a part must start at a multiple of it."""

    def members(self) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """The tensors and the arrays of each."""

    def run(self, parts: Sequence[Part] | None = None) -> torch.Tensor | None:
        """Work on these parts, or on everything where it lies. A result has a row for each."""


Work = tuple[int, list[Part]]
"""The number of a task, and some of its parts, which are on one device."""


def ordered_like(
    task: Task, tensors: Sequence[torch.Tensor], arrays: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The tensor of a member in whose memory order its elements are numbered."""
    return arrays[0] if task.block > 1 and arrays else tensors[0]


def stays_whole(task: Task, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a member cannot be cut. The rows of a strided tensor do not end where blocks do."""
    strided = task.block > 1 and not all(each.is_contiguous() for each in tensors)
    return task.needs_whole_members or strided


def cut_into_runs(
    tensors: Sequence[torch.Tensor], like: torch.Tensor, most: int
) -> Iterator[list[torch.Tensor]]:
    """Views of at most `most` elements, whose row-major order is the memory order of `like`."""
    if not like.is_contiguous():
        order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
        tensors = [tensor.permute(order) for tensor in tensors]
    if like.numel() <= most:
        yield list(tensors)
        return
    if all(tensor.is_contiguous() for tensor in tensors):
        tensors = [tensor.view(-1) for tensor in tensors]
    for index in row_major_blocks(tensors[0].shape, most):
        yield [tensor[index] for tensor in tensors]
