"""Streams state through a ring of buffers: while one is updated, others are read and written."""

import collections
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from .. import _C
from ..swap._arguments import Settings
from ..swap._memory import aligned_bytes
from .windows import PAGE, Window

_FEWEST_BUFFERS, _MOST_BUFFERS = 4, 32
# Torch's threads spin after each update, so windows should be few; but nothing overlaps the first
# one's read or the last one's write.
_LARGEST_WINDOW = 32 << 20

# A page of each of two 16-bit states goes with two pages of their master.
SMALLEST_BUDGET = _FEWEST_BUFFERS * 4 * PAGE

Visit = Callable[[Window, torch.Tensor], None]


class _Transit(NamedTuple):
    window: Window
    buffer: torch.Tensor
    requests: list[_C.IoRequest]

    def wait(self) -> torch.Tensor:
        _C.wait_for(self.requests)
        return self.buffer


class BufferRing:
    def __init__(self, budget: int) -> None:
        self.window_bytes = min(budget // _FEWEST_BUFFERS // PAGE * PAGE, _LARGEST_WINDOW)
        count = min(budget // self.window_bytes, _MOST_BUFFERS)
        self._ring = aligned_bytes(count * self.window_bytes)
        self.engine = _C.IoEngine(Settings().native())

    def run(self, windows: Iterable[Window], visit: Visit, read: bool = True) -> None:
        """Read each window, call `visit` with it and its bytes, and write those back.

        Every transfer has ended when this returns or raises.
        """
        free = list(self._ring.split(self.window_bytes))
        most_reading = len(free) // 2
        reading: collections.deque[_Transit] = collections.deque()
        writing: collections.deque[_Transit] = collections.deque()

        def update_oldest() -> None:
            buffer = reading[0].wait()
            window = reading.popleft().window
            visit(window, buffer[: window.size])
            writing.append(_Transit(window, buffer, self._start(True, window, buffer)))

        def finish_all() -> None:
            while reading:
                update_oldest()
            for transit in writing:
                transit.wait()

        def begin(window: Window, buffer: torch.Tensor) -> None:
            requests = self._start(False, window, buffer) if read else []
            reading.append(_Transit(window, buffer, requests))

        try:
            for window in windows:
                if window.size <= self.window_bytes:
                    begin(window, free.pop() if free else writing.popleft().wait())
                    if len(reading) > most_reading:
                        update_oldest()
                    continue
                finish_all()  # it goes alone, in the whole ring if that is large enough
                fits = window.size <= len(self._ring)
                begin(window, self._ring if fits else aligned_bytes(window.size))
                finish_all()
                writing.pop()
            finish_all()
        finally:
            self.engine.drain()

    def close(self) -> None:
        """With no op of torch's: a collection may call this while a tracer is at work."""
        self.engine.close()
        vars(self).pop("_ring", None)

    def _start(self, write: bool, window: Window, buffer: torch.Tensor) -> list[_C.IoRequest]:
        return [
            self.engine.submit(
                write,
                buffer.data_ptr() + extent.start,
                extent.size,
                buffer,
                extent.file.path,
                extent.offset,
                name=os.fsencode(extent.file.name),
            )
            for extent in window.extents
        ]
