"""Adds a device's gradients to sums on the host, while the backward pass goes on.

Note [Gradients travel in loads]
A load is a few megabytes: a piece of a large gradient, or many small ones joined. A thread copies
it into a pinned buffer on a side stream, waits for that copy, and adds it to the sums. There are
two such threads, so that one copies while the other adds. A load keeps its tensors alive until it
has arrived, and backward waits when too many are on their way.
"""

import collections
import os
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._stores.threads import host_threads
from .._stores.transfer import SideStreams
from .._tensors import dense_strides, lasting_tensors
from .._torch.references import has_aliases

_THREADS, _LOADS_ON_THEIR_WAY, _LARGEST_LOAD = 2, 4, 8 << 20


class HostMemory:
    """Room for one parameter's gradient, in the parameter's memory order."""

    def __init__(self, like: Tensor) -> None:
        dtype, strides = torch.promote_types(like.dtype, torch.float32), dense_strides(like)
        self.flat = torch.empty(like.numel(), dtype=dtype, device="cpu")
        self.shaped = self.flat.as_strided(like.shape, strides)
        outer_first = sorted(range(like.dim()), key=lambda dim: -strides[dim])
        self._order = None if self.shaped.is_contiguous() else outer_first

    def flattened(self, grad: Tensor) -> Tensor:
        return (grad if self._order is None else grad.permute(self._order)).reshape(-1)


class HostSum:
    """One gradient, from its first pass until its last stand-in is dropped."""

    def __init__(self, memory: HostMemory, mover: "Mover") -> None:
        self.memory, self.mover = memory, mover
        self.is_moving = False
        self.failure: BaseException | None = None
        self.lent: list[Tensor] = []
        """While others hold the gradient, its one item has the values, on the device."""

    def wait(self) -> None:
        """Return when the memory holds all that has been added."""
        if self.is_moving:
            self.mover.wait()
        if self.failure is not None:
            raise RuntimeError(
                "offload_gradients: a gradient did not reach the host. Call zero_grad(), and "
                "compute the gradients again."
            ) from self.failure


class _Piece(NamedTuple):
    total: HostSum
    target: Tensor
    source: Tensor
    is_first: bool


class Mover:
    def __init__(self, budget: int) -> None:
        # Torch rounds pinned memory up to a power of two.
        self._load_bytes = min(1 << (budget // 4).bit_length() - 1, _LARGEST_LOAD)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._of_a_thread = threading.local()
        self._has_streams: dict[torch.device, bool] = {}
        self._filling: dict[tuple[Any, torch.dtype], list[_Piece]] = {}
        self._filled_bytes = 0
        self._sent: collections.deque[tuple[Future[None], list[HostSum]]] = collections.deque()
        self._moving: list[Any] = []
        self._lent: collections.deque[weakref.ref[HostSum]] = collections.deque()

    def add(self, total: HostSum, grad: Tensor, is_first: bool) -> None:
        """Nobody else may write to `grad` from now on."""
        memory = total.memory
        if total.is_moving:  # two loads must not write to one sum at once
            self.wait()
        if grad.is_cpu or not self._can_overlap(grad.device):
            _add(memory.shaped, grad.cpu(), is_first)
            return
        stream = torch.accelerator.current_stream(grad.device)
        source, length = memory.flattened(grad), self._load_bytes // grad.itemsize
        with self._lock:
            total.is_moving = True
            self._moving.append(weakref.ref(total))
            if grad.nbytes < self._load_bytes // 2:
                piece = _Piece(total, memory.flat, source, is_first)
                self._filling.setdefault((stream, grad.dtype), []).append(piece)
                self._filled_bytes += grad.nbytes
                if self._filled_bytes >= self._load_bytes // 2:
                    self._send_small_ones()
                    self._wait_for_all_but(_LOADS_ON_THEIR_WAY)
                return
            pieces = list(zip(memory.flat.split(length), source.split(length), strict=True))
            for target, piece_of_grad in pieces:
                self._send(stream, [_Piece(total, target, piece_of_grad, is_first)])
            # This one may wait, or the device would be idle while it is copied.
            self._wait_for_all_but(max(len(pieces), _LOADS_ON_THEIR_WAY))

    def wait(self) -> None:
        """Return when every gradient has arrived."""
        with self._lock:
            self._send_small_ones()
            self._wait_for_all_but(0)
            for reference in self._moving:
                if (total := reference()) is not None:
                    total.is_moving = False
            self._moving = []

    def lend(self, total: HostSum, dtype: torch.dtype, device: torch.device) -> None:
        """Put a sum back on the device, for a collective that may go on after its op has returned.

        Those that were lent earlier return to the host once nobody holds them.
        """
        total.wait()
        with self._lock, lasting_tensors():
            while self._lent:
                if (earlier := self._lent[0]()) is not None:
                    if has_aliases(earlier.lent[0]):
                        break
                    earlier.memory.flat.copy_(earlier.lent[0].cpu())
                    earlier.lent.clear()
                self._lent.popleft()
            total.lent.append(total.memory.flat.to(dtype, copy=True).to(device))
            self._lent.append(weakref.ref(total))

    def close(self) -> None:
        """End its threads, which frees their buffers. The next gradient starts new ones."""
        self.wait()
        if (pool := self._pools.pop(os.getpid(), None)) is not None:
            pool.shutdown()

    def _can_overlap(self, device: torch.device) -> bool:
        if device not in self._has_streams:
            self._has_streams[device] = SideStreams(device).down is not None
        return self._has_streams[device]

    def _send_small_ones(self) -> None:
        for key in list(self._filling):
            self._send(key[0], self._filling[key])
            del self._filling[key]
        self._filled_bytes = 0

    def _send(self, stream: torch.Stream, pieces: list[_Piece]) -> None:
        """Only on `stream` are the pieces sure to be there."""
        with stream:
            source = pieces[0].source if len(pieces) == 1 else torch.cat([p.source for p in pieces])
        if os.getpid() not in self._pools:  # a forked child has none of its parent's threads
            self._pools[os.getpid()] = ThreadPoolExecutor(_THREADS, "offload_gradients")
        totals, ready = [piece.total for piece in pieces], stream.record_event()
        self._sent.append(
            (self._pools[os.getpid()].submit(self._move, source, ready, pieces), totals)
        )

    def _wait_for_all_but(self, count: int) -> None:
        while len(self._sent) > count:
            job, totals = self._sent[0]
            if (failure := job.exception()) is not None:
                for total in totals:
                    total.failure = failure
            self._sent.popleft()

    @torch.no_grad()
    def _move(self, source: Tensor, ready: torch.Event, pieces: list[_Piece]) -> None:
        """Runs on one of the threads."""
        # A new thread's device is the first, and a context there would take some 500 MiB.
        torch.accelerator.set_device_index(source.device)
        own: dict[Any, Any] = vars(self._of_a_thread)
        if source.device not in own:
            own[source.device] = torch.Stream(source.device)
        with own[source.device] as stream:
            if "buffer" not in own:
                own["buffer"] = torch.empty(self._load_bytes, dtype=torch.uint8, pin_memory=True)
            staged = own["buffer"][: source.nbytes].view(source.dtype)
            copy_to_host(stream, ready, staged, source).synchronize()
        with host_threads():
            arrived = staged.split([len(piece.target) for piece in pieces])
            for piece, values in zip(pieces, arrived, strict=True):
                _add(piece.target, values, piece.is_first)


def copy_to_host(stream: torch.Stream, ready: torch.Event, to: Tensor, source: Tensor) -> Any:
    """Start the copy once `ready` has passed. Returns the event of its end."""
    stream.wait_event(ready)
    to.copy_(source, non_blocking=True)
    return stream.record_event()


def _add(target: Tensor, values: Tensor, is_first: bool) -> None:
    target.copy_(values) if is_first else target.add_(values)
