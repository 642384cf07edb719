"""Cuts the tensors of one member into runs of elements, in the order that rounding numbers them."""

from collections.abc import Iterator, Sequence

import torch

from ..swap._memory import row_major_blocks
from .memory import Task


def ordered_like(
    task: Task, tensors: Sequence[torch.Tensor], arrays: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The one whose memory order counts."""
    return arrays[0] if task.in_blocks and arrays else tensors[0]


def stays_whole(
    task: Task, tensors: Sequence[torch.Tensor], arrays: Sequence[torch.Tensor]
) -> bool:
    """Rows of a strided tensor do not end where blocks do."""
    strided = task.in_blocks and not all(each.is_contiguous() for each in tensors)
    return task.needs_whole_members or (strided and bool(arrays))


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
