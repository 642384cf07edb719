"""The tensors that a step reports into. They are made ahead: a compiled step sets no attribute."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._rules.batch import Batch
from .._tensors import lasting_tensors
from .._values import Group
from .skips import SkipWatch, count_if_skipped

NOT_STEPPED = -1.0  # no rule reports a negative number


class Reports:
    @lasting_tensors()
    def __init__(self, owner: str, for_each_param: bool, skipped: int = 0) -> None:
        self._watch, self._for_each_param = SkipWatch(owner, skipped), for_each_param
        self.grad_norm = torch.full((), math.nan, dtype=torch.float32, device="cpu")
        self.skipped = torch.full((), skipped, dtype=torch.int64, device="cpu")
        self.of_params: torch.Tensor | None = None
        """A number for each parameter, if the rule reports one."""

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in (self.grad_norm, self.skipped, self.of_params) if each is not None]

    @lasting_tensors()
    def fit(self, groups: Sequence[Group]) -> None:
        """Make the tensors anew if the parameters' device or number has changed."""
        devices = (group["params"][0].device for group in groups if group["params"])
        device = next(devices, torch.device("cpu"))
        if self.skipped.device != device:
            self.grad_norm = torch.full((), math.nan, dtype=torch.float32, device=device)
            self.skipped = torch.full((), self.skipped_so_far(), dtype=torch.int64, device=device)
            self.of_params = None
        count = sum(len(group["params"]) for group in groups)
        if self._for_each_param and (self.of_params is None or len(self.of_params) != count):
            old = self.grad_norm.new_empty(0) if self.of_params is None else self.of_params[:count]
            self.of_params = torch.cat([old, old.new_full((count - len(old),), NOT_STEPPED)])

    def skipped_so_far(self) -> int:
        return 0 if self.skipped.is_meta else int(self.skipped)

    def note_controls(self, controls: dict[str, Any]) -> None:
        found_inf, norm = controls.get("found_inf"), controls.get("grad_norm")
        if norm is not None:
            self.grad_norm.copy_(norm, non_blocking=norm.is_cpu)
        count_if_skipped(self.skipped, self._watch, found_inf, norm)

    def of_stepped_params(self) -> list[float]:
        values = [] if self.of_params is None else self.of_params.tolist()
        return [value for value in values if value != NOT_STEPPED]


def write(of_params: torch.Tensor | None, batches: Sequence[Batch]) -> None:
    """Copy what the batches' last stages have left into `of_params`."""
    if of_params is None:
        return
    of_params.fill_(NOT_STEPPED)
    for batch in batches:
        # Slice by slice: an index tensor would have to be sent to the device in every step.
        numbers, start = batch.numbers, 0
        ends = [len(numbers)]
        if numbers[-1] - numbers[0] >= len(numbers):
            ends = [i for i in range(1, len(numbers)) if numbers[i] != numbers[i - 1] + 1] + ends
        for end in ends:
            of_params[numbers[start] : numbers[start] + end - start].copy_(batch.passed[start:end])
            start = end
