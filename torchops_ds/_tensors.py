"""Small helpers for tensors of any kind."""

import contextlib
from collections.abc import Iterator

import torch

HOST = torch.device("cpu")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """A context for making state. A tensor made in inference mode could not be updated later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def dense_strides(like: torch.Tensor) -> tuple[int, ...]:
    """The strides of a tensor without gaps that has the memory order of `like`."""
    return (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()


def row_major_blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a tensor into consecutive row-major runs of at most `most` elements."""
    numel = torch.Size(shape).numel()
    if numel <= most:
        yield ()
        return
    row = numel // shape[0]
    if row <= most:
        for first in range(0, shape[0], most // row):
            yield (slice(first, first + most // row),)
    else:
        for index in range(shape[0]):
            yield from ((index, *rest) for rest in row_major_blocks(shape[1:], most))
