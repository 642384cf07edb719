"""A store in the host's memory, whose cores update it wherever the parameters are."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .memory import Need, Store
from .staged import Rows, StagedStore, joined
from .task import Task
from .transfer import HostTransfer


class HostStore(StagedStore):
    offloads = True

    def __init__(self, owner: str, budget: int) -> None:
        super().__init__(owner, budget)
        self._transfer = HostTransfer(budget)

    def make(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        return super().make([need.on_host() for need in needs])

    def lies_beside(self, param: torch.Tensor) -> bool:
        return param.is_cpu

    def takes(self, array: torch.Tensor, like: torch.Tensor) -> bool:
        return array.is_cpu

    def run(self, tasks: Sequence[Task]) -> list[torch.Tensor | None]:
        work = [(number, task.members) for number, task in enumerate(tasks)]
        results: Rows = [[] for _ in tasks]
        self._run_each(tasks, self._transfer.on_host(tasks, work), results)
        return joined(results)

    def for_load(self, saved: Iterable[torch.Tensor], state: dict[Any, Any]) -> Store:
        if not self._failed_mid_step:
            return self
        self._expect_none_live(saved)
        return HostStore(self._owner, self.budget)

    def close(self) -> None:
        self._transfer.close()
