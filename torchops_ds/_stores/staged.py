"""What the stores share that take a step part by part, and so can stop halfway."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._checks import refuse, refuse_after_half_a_step
from .._tensors import lasting_tensors
from .memory import Store
from .task import Task, Work
from .threads import host_threads

Rows = list[list[torch.Tensor]]
"""For each task, the results of its runs so far."""


def joined(results: Rows) -> list[Any]:
    return [torch.cat(rows) if rows else None for rows in results]


class StagedStore(Store):
    on_host = True

    def __init__(self, owner: str, budget: int) -> None:
        super().__init__()
        self.budget, self._owner, self._spoiled = budget, owner, False

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """If the block fails once a task has begun, only a checkpoint helps."""
        self.expect_whole()
        threads = host_threads() if self.offloads else contextlib.nullcontext()
        with threads, lasting_tensors():  # the buffers outlast the step
            yield
            self._spoiled = False

    def expect_whole(self) -> None:
        if self._spoiled:
            refuse_after_half_a_step(self._owner)

    def _run_each(
        self, tasks: Sequence[Task], work: Generator[Work, None, None], results: Rows
    ) -> None:
        with contextlib.closing(work):
            for number, parts in work:
                self._spoiled = True
                if (result := tasks[number].run(parts)) is not None:
                    results[number].append(result)

    def _expect_none_live(self, saved: Iterable[torch.Tensor]) -> None:
        if any(map(self.locate, saved)):
            got = "the live state, which is no longer whole"
            refuse(self._owner, "state_dict", "a checkpoint that was saved or copied", got)
