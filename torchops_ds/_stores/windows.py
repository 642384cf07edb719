"""Cuts arrays in files into windows: the pieces of one or more members that fill a buffer."""

import dataclasses
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._operands import Operands
from .memory import Location
from .state_file import StateFile
from .task import Task

PAGE = mmap.PAGESIZE

Locate = Callable[[torch.Tensor], Location | None]


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def in_the_file(member: Operands) -> list[torch.Tensor]:
    pairs = zip(member.format.arrays, member.state, strict=True)
    return [tensor for array, tensor in pairs if not array.is_small() and tensor.numel()]


def _room(member: Operands) -> int:
    return sum(whole_pages(array.nbytes) for array in in_the_file(member))


class Piece(NamedTuple):
    task: int
    operands: Operands
    starts: dict[int, int]
    """By the id of each array that maps the file, where its bytes are in the buffer."""

    def in_buffer(self, buffer: torch.Tensor) -> Operands:
        def staged(array: torch.Tensor) -> torch.Tensor:
            if (start := self.starts.get(id(array))) is None:
                return array if array.numel() else array.to(buffer.device)
            flat = buffer[start : start + array.nbytes].view(array.dtype)
            return flat.as_strided(array.shape, array.stride())

        return self.operands._replace(state=[*map(staged, self.operands.state)])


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

    def add(self, task: int, piece: Operands, locate: Locate) -> None:
        self.pieces.append(Piece(task, piece, starts := {}))
        for array in in_the_file(piece):
            place, whole = locate(array), array.untyped_storage()
            assert place is not None
            offset, size = array.data_ptr() - place.pack.address, array.nbytes
            if offset + size == place.offset + whole.nbytes() and offset % PAGE == 0:
                size = whole_pages(size)  # with its padding, so that it joins the next array
            starts[id(array)] = self.size
            self._append(Extent(place.pack, offset, self.size, size))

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


def _most_elements(member: Operands, window_bytes: int) -> int:
    if _room(member) <= window_bytes:
        return member.weight.numel()
    widths = [x.dtype.itemsize / x.block for x in member.format.arrays if not x.is_small()]
    unit = int(PAGE / min(widths))  # so many elements fill whole pages in every array
    return max(int(window_bytes / sum(widths)) // unit, 1) * unit


def cut_into_windows(tasks: Sequence[Task], window_bytes: int, locate: Locate) -> Iterator[Window]:
    """Only a window with a single piece can be larger than `window_bytes`."""
    window = Window()
    for number, task in enumerate(tasks):
        for member in task.members:
            for piece in task.pieces(member, _most_elements(member, window_bytes)):
                if window.pieces and window.size + _room(piece) > window_bytes:
                    yield window
                    window = Window()
                window.add(number, piece, locate)
    if window.pieces:
        yield window
