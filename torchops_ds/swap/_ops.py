"""The kernels of the swap ops. They use only ATen copies, so they serve every device."""

import os

import torch

from .. import _C
from . import _checks as checks
from . import _memory as memory
from ._queue import queues

# A tensor that is not plain passes through two host buffers of this size, turn by turn.
STAGE_BYTES = 16 << 20


def swap_out(token: torch.Tensor, tensor: torch.Tensor, path: str, offset: int = 0) -> None:
    checks.swap_out(token, tensor, path, offset)
    memory.check_backed("swap_out", "tensor", tensor)
    _write(queues.resolve("swap_out", token), tensor, os.fsencode(path), offset)


def swap_in(token: torch.Tensor, out: torch.Tensor, path: str, offset: int = 0) -> None:
    checks.swap_in(token, out, path, offset)
    memory.check_backed("swap_in", "out", out)
    queue, file = queues.resolve("swap_in", token), os.fsencode(path)
    prefetched = queue.take(file, offset, out.nbytes)
    if prefetched is None:
        _read(queue, out, file, offset)
        return
    buffer, start = prefetched
    raw = memory.byte_tensor(buffer, start, out.nbytes)
    memory.copy(out, memory.shaped_like(raw.clone() if start % out.element_size() else raw, out))


def swap_out_async(token: torch.Tensor, tensor: torch.Tensor, path: str, offset: int = 0) -> None:
    checks.swap_out_async(token, tensor, path, offset)
    memory.check_backed("swap_out_async", "tensor", tensor)
    queue, file = queues.resolve("swap_out_async", token), os.fsencode(path)
    snapshot = queue.reserve(tensor.nbytes) if tensor.nbytes else None
    if snapshot is None:
        _write(queue, tensor, file, offset)
        return
    memory.copy(memory.shaped_like(memory.byte_tensor(snapshot), tensor), tensor)
    queue.write_snapshot(snapshot, file, offset)


def swap_prefetch(token: torch.Tensor, path: str, nbytes: int, offset: int = 0) -> None:
    checks.swap_prefetch(token, path, nbytes, offset)
    queues.resolve("swap_prefetch", token).prefetch(os.fsencode(path), offset, nbytes)


def swap_wait(token: torch.Tensor) -> None:
    checks.swap_wait(token)
    queues.resolve("swap_wait", token).wait()


def _start(
    queue: _C.SwapQueue, write: bool, plain: torch.Tensor, path: bytes, offset: int
) -> _C.IoRequest:
    return memory.submit(queue.engine, write, plain, path, offset, urgent=True)


def _stages(tensor: torch.Tensor) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each part's position, the part, and its place in host memory; neighbours' places differ."""
    parts = memory.parts(tensor, STAGE_BYTES)
    buffers = [memory.aligned_bytes(min(tensor.nbytes, STAGE_BYTES)) for _ in parts[:2]]
    return [
        (position, part, memory.shaped_like(buffers[index % 2], part))
        for index, (position, part) in enumerate(parts)
    ]


def _write(queue: _C.SwapQueue, tensor: torch.Tensor, path: bytes, offset: int) -> None:
    if memory.is_plain(tensor) or not tensor.nbytes:
        queue.settle(_start(queue, True, tensor, path, offset))
        return
    previous = None
    for position, part, staged in _stages(tensor):
        memory.copy(staged, part)
        if previous is not None:
            queue.settle(previous)
        previous = _start(queue, True, staged, path, offset + position)
    assert previous is not None
    queue.settle(previous)


def _read(queue: _C.SwapQueue, out: torch.Tensor, path: bytes, offset: int) -> None:
    if memory.is_plain(out) or not out.nbytes:
        queue.settle(_start(queue, False, out, path, offset))
        return
    # From the end, so that a short file is found before `out` changes.
    arrived = None
    for position, part, staged in reversed(_stages(out)):
        request = _start(queue, False, staged, path, offset + position)
        if arrived is not None:
            memory.copy(*arrived)
        queue.settle(request)
        arrived = part, staged
    assert arrived is not None
    memory.copy(*arrived)
