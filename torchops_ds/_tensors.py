"""Small helpers for tensors of any kind."""

import contextlib
import math
from collections.abc import Iterator

import torch

from . import _C

HOST = torch.device("cpu")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """A context for making state. A tensor made in inference mode could not be updated later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def in_huge_pages(empty: torch.Tensor) -> torch.Tensor:
    """Ask for those before a new tensor is filled. With small pages, the faults take most time."""
    if type(empty) is torch.Tensor and empty.is_cpu and empty.nbytes >= 4 << 20:
        _C.advise_huge_pages(empty.data_ptr(), empty.nbytes)
    return empty


def dense_strides(like: torch.Tensor) -> tuple[int, ...]:
    """The strides of a tensor without gaps that has the memory order of `like`."""
    return (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, outermost first."""
    strides = [-dim for dim in range(tensor.dim())] if tensor.is_contiguous() else tensor.stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def row_major_blocks(
    shape: tuple[int, ...], most: int, unit: int = 1
) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a tensor into consecutive row-major runs that start at multiples of `unit`.

    A run has at most `most` elements, unless the fewest rows that fill whole units have more.
    """
    numel = math.prod(shape)
    if numel <= most:
        yield ()
    elif (row := numel // shape[0]) > most and row % unit == 0:
        for index in range(shape[0]):
            yield from ((index, *rest) for rest in row_major_blocks(shape[1:], most, unit))
    else:
        fewest = unit // math.gcd(row, unit)
        rows = max(most // row // fewest, 1) * fewest
        yield from ((slice(first, first + rows),) for first in range(0, shape[0], rows))
