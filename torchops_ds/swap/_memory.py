"""Tensors as the engine sees them: runs of bytes in host memory."""

from typing import Any

import torch

from .. import _C
from .._checks import refuse
from .._tensors import row_major_blocks


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory already is what its file holds."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def byte_tensor(buffer: Any, start: int = 0, size: int = -1) -> torch.Tensor:
    """A tensor over part of `buffer`, which it keeps alive."""
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=start, count=size)


def aligned_bytes(size: int) -> torch.Tensor:
    """Page-aligned zeros, which the engine need not copy."""
    return byte_tensor(_C.HostBuffer(max(size, 1)))[:size]


def shaped_like(raw: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The first bytes of `raw` as a contiguous tensor of the other's dtype and shape."""
    return raw[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """A plain ATen copy, so on any device it is in order with the current stream."""
    if source.element_size() == 1 and source.dtype != torch.uint8:
        # ATen cannot copy some packed dtypes, and would turn a bool's byte into 0 or 1.
        destination, source = destination.view(torch.uint8), source.view(torch.uint8)
    with torch.no_grad():
        destination.copy_(source)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    staged = shaped_like(aligned_bytes(tensor.nbytes), tensor)
    copy(staged, tensor)
    return staged


def parts(tensor: torch.Tensor, most_bytes: int) -> list[tuple[int, torch.Tensor]]:
    """Views that cover the tensor in row-major order, each with the position of its first byte."""
    position, result = 0, []
    for index in row_major_blocks(tensor.shape, most_bytes // tensor.element_size()):
        part = tensor[index] if index else tensor
        result.append((position, part))
        position += part.nbytes
    return result


def submit(
    engine: _C.IoEngine, write: bool, tensor: torch.Tensor, path: bytes, offset: int, **options: Any
) -> _C.IoRequest:
    """Start moving a plain tensor. The request holds its storage, as `.data` may be rebound."""
    storage = tensor.untyped_storage()
    return engine.submit(write, tensor.data_ptr(), tensor.nbytes, storage, path, offset, **options)


def check_backed(op: str, name: str, tensor: torch.Tensor) -> None:
    """FSDP frees a parameter by resizing its storage to nothing, and leaves the shape."""
    if tensor.numel() == 0:
        return
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if (held := tensor.untyped_storage().nbytes()) < needed:
        refuse(op, name, f"a storage of {needed} bytes", held)
