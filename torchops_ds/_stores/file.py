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
from .._tensors import dense_strides
from .memory import Need, Store
from .staged import Rows, StagedStore, joined
from .state_file import StateFile
from .stream import Stream, Visit
from .task import Part, Task, Work, ordered_like, stays_whole
from .transfer import HostTransfer
from .windows import PAGE, Job, Piece, Window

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
        self._stream = Stream(budget)

    def reserve(self, needs: Sequence[Need]) -> StateFile:
        """A file with room for these."""
        size = sum(self._room(need.nbytes) for need in needs)
        if self._newest is None or self._newest.used + size > self._newest.size:
            self._newest = None  # first, as an unused file may hold the space
            self._newest = StateFile(self.directory, max(size, PAGE))
            self._files.add(self._newest)
        return self._newest

    def make(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        made, jobs = [], []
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
                jobs.append(Job([value.expand(array.shape)], array, self._places_of([array])))

        def fill(window: Window, buffer: torch.Tensor) -> None:
            buffer.zero_()
            for piece in window.pieces:
                piece.arrays(buffer)[0].copy_(piece.tensors[0])

        self._pass(jobs, fill, read=False)
        return made

    def make_small(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        return self._small.make([need.on_host() if self.offloads else need for need in needs])

    def takes(self, array: torch.Tensor, like: torch.Tensor) -> bool:
        # Stochastic rounding numbers the elements in the parameter's memory order.
        same_order = array.stride() == dense_strides(like) or (
            array.is_contiguous() and like.is_contiguous()
        )
        return not array.numel() or (same_order and self.locate(array) is not None)

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        jobs, owners = [], []
        for number, task in enumerate(tasks):
            for member, (tensors, arrays) in enumerate(task.members()):
                like, whole = ordered_like(task, tensors, arrays), stays_whole(task, tensors)
                jobs.append(Job(tensors, like, self._places_of(arrays), whole))
                owners.append((number, member))
        places = [place for job in jobs for place, _ in job.arrays if place]
        if len(set(places)) < len(places):  # one would be read before the other is written
            refuse(self._owner, "state", "memory of its own for each parameter", "a shared tensor")
        results: Rows = [[] for _ in tasks]

        def parts(pieces: Iterable[Piece], buffer: torch.Tensor) -> list[Part]:
            return [
                Part(owners[p.job][1], p.position, p.last, p.tensors, p.arrays(buffer))
                for p in pieces
            ]

        def visit_devices(
            shares: list[tuple[int, list[Piece]]], host: torch.Tensor
        ) -> Generator[Work, None, None]:
            for device, here in itertools.groupby(shares, lambda s: s[1][0].tensors[0].device):
                buffer = host.to(device)
                yield from ((number, parts(pieces, buffer)) for number, pieces in here)
                if buffer is not host:
                    host.copy_(buffer)

        def update(window: Window, host: torch.Tensor) -> None:
            found = itertools.groupby(window.pieces, lambda piece: owners[piece.job][0])
            shares = [(number, list(pieces)) for number, pieces in found]
            if self.offloads:
                work = self._transfer.on_host(
                    tasks, [(n, parts(pieces, host)) for n, pieces in shares]
                )
            else:
                work = visit_devices(shares, host)
            self._run_each(tasks, work, results)

        self._pass(jobs, update)
        return joined(results)

    def is_untidy(self) -> bool:
        return super().is_untidy() or (self._places_since > 0 and len(self._files) > _MOST_FILES)

    def tidy(self, arrays: Iterable[torch.Tensor], merge: bool = False) -> None:
        arrays = list(arrays)
        self._small.tidy(arrays)
        super().tidy(arrays)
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
            self._spoiled = False
        return self

    def close(self) -> None:
        self._closed = True
        self._stream.close()
        self._transfer.close()
        self._remove_files()

    def _places_of(self, arrays: Sequence[torch.Tensor]) -> list[Any]:
        return [(self.locate(array) if array.numel() else None, array.dtype) for array in arrays]

    def _pass(self, jobs: Sequence[Job], visit: Visit, read: bool = True) -> None:
        self._expect_open()
        with torch.no_grad(), self._streaming:
            self._stream.run(jobs, visit, read)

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
        if self._stream.engine.inherited:
            raise RuntimeError(
                f"{self._owner}: its files belong to the process that made it; make a new "
                "optimizer after fork()"
            )
        if self._streaming.locked():
            raise RuntimeError(
                f"{self._owner}: its state is in transit; do not use it from another thread or a "
                "signal handler during a step"
            )
