"""What the stores share that take a step piece by piece, and so can stop halfway."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence

import torch

from .._checks import refuse, refuse_after_half_a_step
from .._tensors import lasting_tensors
from .memory import Store
from .task import Task, Work

Rows = list[list[torch.Tensor]]
"""For each task, the results of its runs so far."""


def joined(results: Rows) -> list[torch.Tensor | None]:
    return [torch.cat(rows) if rows else None for rows in results]


class StagedStore(Store):
    on_host = True

    def __init__(self, owner: str, budget: int) -> None:
        super().__init__()
        self.budget, self._owner, self._failed_mid_step = budget, owner, False

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """If the block fails once a task has begun, only a checkpoint helps."""
        self.expect_whole()
        with lasting_tensors():  # the buffers outlast the step
            yield
            self._failed_mid_step = False

    def expect_whole(self) -> None:
        if self._failed_mid_step:
            refuse_after_half_a_step(self._owner)

    def _run_each(
        self, tasks: Sequence[Task], work: Generator[Work, None, None], results: Rows
    ) -> None:
        with contextlib.closing(work):
            for number, members in work:
                self._failed_mid_step = True
                if (result := tasks[number].update(members)) is not None:
                    results[number].append(result)

    def _expect_none_live(self, saved: Iterable[torch.Tensor]) -> None:
        if any(map(self.locate, saved)):
            got = "the live state, which is no longer whole"
            refuse(self._owner, "state_dict", "a checkpoint that was saved or copied", got)
