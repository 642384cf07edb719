"""Takes a device's weights and gradients to the host's kernels, and the new weights back.

Note [The host keeps no weights]
Each weight comes down with its gradient. A copy on the host would halve that traffic, but take as
many bytes again as the weights do, and miss every edit that is made through `.data`.
"""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._operands import Operands
from .._tensors import dense_strides
from .task import Task, Work

# One is being updated, two are on their way down, and one is on its way up.
_BUFFERS, _AHEAD = 4, 2
# Aim for 8 loads, so that copies overlap compute, of at least 2 MiB each, to amortize Python.
_FEWEST_LOADS, _SMALLEST_LOAD = 8, 2 << 20
_ALIGNMENT = 64

Copy = tuple[torch.Tensor, torch.Tensor]
"""A destination and its source."""


class SideStreams:
    """One for each direction. A device that lacks them, or pinned memory, gets blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.down: torch.Stream | None = None
        self.up: torch.Stream | None = None
        with contextlib.suppress(*(() if device.type == "cuda" else (RuntimeError, ValueError))):
            torch.accelerator.current_stream(device).record_event().synchronize()
            torch.empty(1, device="cpu", pin_memory=True)
            self.down, self.up = torch.Stream(device), torch.Stream(device)

    def begin(self) -> None:
        """Wait for earlier work, which makes the gradients and may still read the weights."""
        if self.down is not None:
            self.down.wait_stream(torch.accelerator.current_stream(self.device))

    def end(self) -> None:
        if self.down is not None and self.up is not None:
            torch.accelerator.current_stream(self.device).wait_stream(self.up)
            self.down.synchronize()  # after a failure, it may be reading gradients


def _start(stream: torch.Stream | None, copies: Iterable[Copy]) -> torch.Event | None:
    with contextlib.nullcontext() if stream is None else stream:
        for destination, source in copies:
            destination.copy_(source, non_blocking=stream is not None)
    return None if stream is None else stream.record_event()


class _Buffer:
    def __init__(self, size: int, pinned: bool) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.emptied: torch.Event | None = None


class _Load(NamedTuple):
    task: int
    members: list[Operands]
    """Their weights and gradients lie in `buffer`."""
    buffer: _Buffer
    arrived: torch.Event | None
    way_back: torch.Stream | None
    weights: list[Copy]


def _must_come(task: Task) -> bool:
    return not (task.runs_on_the_device or task.members[0].weight.is_cpu)


def _travelling(member: Operands) -> list[torch.Tensor]:
    """An offloaded gradient is on the host already."""
    return [member.weight] if member.grad.is_cpu else [member.weight, member.grad]


def _room(tensors: Sequence[torch.Tensor]) -> int:
    return sum(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def _shares(
    task: Task, members: Sequence[Operands], most_bytes: int
) -> Iterator[tuple[list[Operands], int]]:
    """The pieces and the bytes of each load. Only one that cannot be cut smaller can take more."""
    share: list[Operands] = []
    size = 0
    for member in members:
        for piece in task.pieces(
            member, most_bytes // sum(x.itemsize for x in _travelling(member))
        ):
            room = _room(_travelling(piece))
            if share and size + room > most_bytes:
                yield share, size
                share, size = [], 0
            share.append(piece)
            size += room
    if share:
        yield share, size


class HostTransfer:
    """Moves one load of pieces after another through a ring of pinned buffers."""

    def __init__(self, budget: int) -> None:
        # Torch rounds pinned memory up to a power of two.
        self._buffer_bytes = 1 << (budget // _BUFFERS).bit_length() - 1
        self._buffers: collections.deque[_Buffer] = collections.deque()
        self._streams: dict[torch.device, SideStreams] = {}

    def on_host(self, tasks: Sequence[Task], work: Sequence[Work]) -> Generator[Work, None, None]:
        """The same work, with its tensors on the host. Each weight goes back afterwards.

        When this ends or is closed, what follows on the current streams waits for those copies.
        """
        away = [(number, members) for number, members in work if _must_come(tasks[number])]
        yield from ((number, members) for number, members in work if not _must_come(tasks[number]))
        total = sum(_room(_travelling(each)) for _, members in away for each in members)
        most_bytes = min(max(total // _FEWEST_LOADS, _SMALLEST_LOAD), self._buffer_bytes)
        arriving: collections.deque[_Load] = collections.deque()
        with contextlib.ExitStack() as endings:
            for device in {members[0].weight.device for _, members in away}:
                if device not in self._streams:
                    self._streams[device] = SideStreams(device)
                self._streams[device].begin()
                endings.callback(self._streams[device].end)
            for number, members in away:
                for share, size in _shares(tasks[number], members, most_bytes):
                    arriving.append(self._fetch(tasks[number], number, share, size))
                    while len(arriving) > (_AHEAD if size <= self._buffer_bytes else 0):
                        yield from self._serve(arriving.popleft())
            while arriving:
                yield from self._serve(arriving.popleft())

    def close(self) -> None:
        self._buffers.clear()

    def _fetch(self, task: Task, number: int, members: list[Operands], size: int) -> _Load:
        streams = self._streams[members[0].weight.device]
        if size > self._buffer_bytes:
            buffer, down, up = _Buffer(size, pinned=False), None, None
        else:
            buffer, down, up = self._next_buffer(streams.down is not None), streams.down, streams.up
        if buffer.emptied is not None:
            buffer.emptied.synchronize() if down is None else down.wait_event(buffer.emptied)
        copies: list[Copy] = []
        staged, weights, start = [], [], 0
        for member in members:
            on_host, strides = [member.weight, member.grad], dense_strides(member.weight)
            for i, tensor in enumerate(_travelling(member)):
                raw = buffer.bytes[start : start + tensor.nbytes]
                on_host[i] = raw.view(tensor.dtype).as_strided(tensor.shape, strides)
                copies.append((on_host[i], tensor))
                start += _room([tensor])
            staged.append(member._replace(weight=on_host[0], grad=on_host[1]))
            if not task.only_reads_weights:
                weights.append((member.weight, on_host[0]))
        return _Load(number, staged, buffer, _start(down, copies), up, weights)

    def _serve(self, load: _Load) -> Iterator[Work]:
        if load.arrived is not None:
            load.arrived.synchronize()
        yield load.task, load.members
        load.buffer.emptied = _start(load.way_back, load.weights)

    def _next_buffer(self, pinned: bool) -> _Buffer:
        if len(self._buffers) < _BUFFERS:
            self._buffers.append(_Buffer(self._buffer_bytes, pinned))
        else:
            self._buffers.rotate(-1)
        return self._buffers[-1]
