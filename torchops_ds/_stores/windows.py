"""Cuts arrays in files into windows: the pieces of one or more members that fill a buffer."""

import dataclasses
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._tensors import dense_strides
from .memory import Location
from .state_file import StateFile
from .task import cut_into_runs

PAGE = mmap.PAGESIZE


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


class Job(NamedTuple):
    tensors: Sequence[torch.Tensor]
    """They are cut along with the arrays, which lie in the memory order of `like`."""
    like: torch.Tensor
    arrays: Sequence[tuple[Location, torch.dtype]]
    whole: bool = False
    """Whether it must stay in one piece, with its dimensions in their order."""

    def nbytes(self, numel: int) -> int:
        """The room that this many elements of every array take."""
        return sum(whole_pages(numel * dtype.itemsize) for _, dtype in self.arrays)


class Piece(NamedTuple):
    """A run of one job's elements, in the order of the file."""

    job: int
    position: int
    last: bool
    tensors: list[torch.Tensor]
    starts: list[tuple[int, torch.dtype]]
    """Where the run of each array is in the buffer."""
    strides: Sequence[int] | None
    """Those of the arrays, unless they are row-major."""

    def arrays(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        shape, numel = self.tensors[0].shape, self.tensors[0].numel()
        runs = [buffer[at : at + numel * dtype.itemsize].view(dtype) for at, dtype in self.starts]
        if self.strides is None:
            return [run.view(shape) for run in runs]
        return [run.as_strided(shape, self.strides) for run in runs]


@dataclasses.dataclass
class Extent:
    """Bytes that are consecutive both in a file and in the buffer."""

    file: StateFile
    offset: int
    start: int
    size: int


class Window:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.extents: list[Extent] = []
        self.size = 0

    def add(self, number: int, job: Job, position: int, tensors: list[torch.Tensor]) -> None:
        numel = tensors[0].numel()
        strides = dense_strides(job.like) if job.whole else None
        piece = Piece(number, position, position + numel == job.like.numel(), tensors, [], strides)
        for place, dtype in job.arrays:
            piece.starts.append((self.size, dtype))
            if numel:
                offset, size = place.offset + position * dtype.itemsize, numel * dtype.itemsize
                if piece.last and offset % PAGE == 0:
                    size = whole_pages(size)  # with its padding, so that it joins the next array
                self._append(Extent(place.pack, offset, self.size, size))
        self.pieces.append(piece)

    def _append(self, new: Extent) -> None:
        self.size += whole_pages(new.size)
        last = self.extents[-1] if self.extents else None
        if (
            last is not None
            and last.file is new.file
            and new.offset - last.offset == new.start - last.start == last.size
        ):
            last.size += new.size
        else:
            self.extents.append(new)


def _runs(job: Job, window_bytes: int) -> Iterable[list[torch.Tensor]]:
    if job.whole:
        return [list(job.tensors)]
    most = job.like.numel()
    if job.nbytes(most) > window_bytes:
        # So many elements fill whole pages in every array.
        unit = PAGE // min(dtype.itemsize for _, dtype in job.arrays)
        most = max(window_bytes // job.nbytes(unit), 1) * unit
    return cut_into_runs(job.tensors, job.like, most)


def cut_into_windows(jobs: Sequence[Job], window_bytes: int) -> Iterator[Window]:
    """Only a window with a single piece can be larger than `window_bytes`."""
    window = Window()
    for number, job in enumerate(jobs):
        position = 0
        for run in _runs(job, window_bytes):
            if window.pieces and window.size + job.nbytes(run[0].numel()) > window_bytes:
                yield window
                window = Window()
            window.add(number, job, position, run)
            position += run[0].numel()
    if window.pieces:
        yield window
