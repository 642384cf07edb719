"""A store whose packs are files.

Note [State is a view of the file]
`optimizer.state[param]` holds tensors that map the file, so whatever reads, edits or saves the
state finds it where torch's optimizers keep it. A step does not touch them: it moves the same
bytes by direct I/O, and the kernel keeps the two coherent.
"""

import itertools
import threading
import weakref
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from .._checks import refuse
from .._codecs import Floats
from .._operands import Format, Operands
from .._tensors import dense_strides
from .memory import Need, Store
from .ring import BufferRing, Visit
from .staged import Rows, StagedStore, joined
from .state_file import StateFile
from .task import Task, Work
from .transfer import HostTransfer
from .windows import PAGE, Piece, Window, cut_into_windows, in_the_file

_MOST_FILES = 8


class FileStore(StagedStore):
    alignment = PAGE

    def __init__(self, owner: str, directory: Path, budget: int, offloads: bool) -> None:
        super().__init__(owner, budget)
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.offloads, self._closed = directory, offloads, False
        self._transfer = HostTransfer(budget)
        self._streaming = threading.Lock()
        self._files: weakref.WeakSet[StateFile] = weakref.WeakSet()
        self._newest: StateFile | None = None
        self._small = Store()
        self._ring = BufferRing(budget)

    def reserve(self, needs: Sequence[Need]) -> StateFile:
        """A file with room for these."""
        size = sum(self._room(need.nbytes) for need in needs)
        if self._newest is None or self._newest.used + size > self._newest.size:
            self._newest = None  # first, as an unused file may hold the space
            self._newest = StateFile(self.directory, max(size, PAGE))
            self._files.add(self._newest)
        return self._newest

    def make(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        made, filled = [], []
        file = self.reserve(needs) if any(need.nbytes for need in needs) else None
        for need in needs:
            if file is None or not need.nbytes:  # torch.save would take it for the next array
                made.append(torch.empty(need.like.shape, dtype=need.dtype, device="cpu"))
                continue
            made.append(array := self._view(file, file.mapping, need))
            if torch.is_tensor(need.value) or need.value:  # a new file holds zeros
                value = need.value
                if not torch.is_tensor(value):
                    value = torch.full((), value, dtype=need.dtype, device="cpu")
                # The value takes a gradient's place, so that it is cut along with the array.
                format, value = Format([Floats("", need.dtype)]), value.expand(array.shape)
                filled.append(Operands(format, array, value, torch.zeros(()), [array], array))

        def fill(window: Window, buffer: torch.Tensor) -> None:
            buffer.zero_()
            for piece in window.pieces:
                piece.in_buffer(buffer).state[0].copy_(piece.operands.grad)

        self._pass([Task(filled, lambda _: None)], fill, read=False)
        return made

    def make_small(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        return self._small.make([need.on_host() if self.offloads else need for need in needs])

    def takes(self, array: torch.Tensor, like: torch.Tensor) -> bool:
        # Stochastic rounding numbers the elements in the parameter's memory order.
        same_order = array.stride() == dense_strides(like) or (
            array.is_contiguous() and like.is_contiguous()
        )
        return not array.numel() or (same_order and self.locate(array) is not None)

    def run(self, tasks: Sequence[Task]) -> list[torch.Tensor | None]:
        arrays = (x for task in tasks for member in task.members for x in in_the_file(member))
        places = [*map(self.locate, arrays)]
        if len(set(places)) < len(places):  # one would be read before the other is written
            refuse(self._owner, "state", "memory of its own for each parameter", "a shared tensor")
        results: Rows = [[] for _ in tasks]

        def work_in(pieces: Iterable[Piece], buffer: torch.Tensor) -> list[Work]:
            shares = itertools.groupby(pieces, lambda piece: piece.task)
            return [(task, [piece.in_buffer(buffer) for piece in some]) for task, some in shares]

        def visit_devices(window: Window, host: torch.Tensor) -> Generator[Work, None, None]:
            for device, here in itertools.groupby(
                window.pieces, lambda x: x.operands.weight.device
            ):
                buffer = host.to(device)
                yield from work_in(here, buffer)
                if buffer is not host:
                    host.copy_(buffer)

        def update(window: Window, host: torch.Tensor) -> None:
            if self.offloads:
                work = self._transfer.on_host(tasks, work_in(window.pieces, host))
            else:
                work = visit_devices(window, host)
            self._run_each(tasks, work, results)

        self._pass(tasks, update)
        return joined(results)

    def needs_compacting(self) -> bool:
        return super().needs_compacting() or (
            self._places_since > 0 and len(self._files) > _MOST_FILES
        )

    def compact(self, arrays: Iterable[torch.Tensor]) -> None:
        arrays = list(arrays)
        self._small.compact(arrays)
        super().compact(arrays)
        in_use = {place.pack for place in self._places.values()}
        if self._newest is not None and self._newest.used and self._newest not in in_use:
            self._newest = None

    def expect_whole(self) -> None:
        self._expect_open()
        super().expect_whole()
        for file in self._files:
            file.check_size()

    def for_load(self, saved: Iterable[torch.Tensor], state: dict[Any, Any]) -> Store:
        self._expect_open()
        try:
            self.expect_whole()
        except (RuntimeError, OSError):  # it is worth nothing, and the checkpoint needs its space
            self._expect_none_live(saved)
            state.clear()
            self._remove_files()
            self._failed_mid_step = False
        return self

    def close(self) -> None:
        self._closed = True
        self._ring.close()
        self._transfer.close()
        self._remove_files()

    def _pass(self, tasks: Sequence[Task], visit: Visit, read: bool = True) -> None:
        self._expect_open()
        with torch.no_grad(), self._streaming:
            windows = cut_into_windows(tasks, self._ring.window_bytes, self.place_of_storage)
            self._ring.run(windows, visit, read)

    def _to_move(self, by_pack: dict[Any, list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        """Wasteful files, and small ones once there are many, become one."""
        moving = super()._to_move(by_pack)
        if len(by_pack) > _MOST_FILES:
            smallest = sorted(by_pack, key=lambda file: file.used)[: 1 - _MOST_FILES // 2]
            moving += [by_pack[file] for file in smallest]
        if moving:
            self._newest = None  # it may be one of them
        return [[*{id(a): a for arrays in moving for a in arrays}.values()]] if moving else []

    def _remove_files(self) -> None:
        self._newest = None
        for file in list(self._files):
            file.remove()
        self._files.clear()
        self._places.clear()

    def _expect_open(self) -> None:
        if self._closed:
            raise ValueError(f"{self._owner}: expected an open optimizer, got a closed one")
        if self._ring.engine.inherited:
            raise RuntimeError(
                f"{self._owner}: its files belong to the process that made it; make a new "
                "optimizer after fork()"
            )
        if self._streaming.locked():
            raise RuntimeError(
                f"{self._owner}: its state is in transit; do not use it from another thread or a "
                "signal handler during a step"
            )
