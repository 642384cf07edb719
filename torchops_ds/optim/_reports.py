"""The tensors that a step reports into. They are made ahead: a compiled step sets no attribute."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ._skips import SkipWatch, count_if_skipped
from ._update import Outcome
from ._values import Group

NOT_STEPPED = -1.0  # no rule reports a negative number


class Reports:
    def __init__(self, owner: str, for_each_param: bool, skipped: int = 0) -> None:
        self._watch, self._for_each_param = SkipWatch(owner, skipped), for_each_param
        self.grad_norm = torch.full((), math.nan, dtype=torch.float32, device="cpu")
        self.skipped = torch.full((), skipped, dtype=torch.int64, device="cpu")
        self.of_params: torch.Tensor | None = None

    def fit(self, groups: Sequence[Group]) -> None:
        """To the parameters' device and number."""
        devices = (group["params"][0].device for group in groups if group["params"])
        device = next(devices, torch.device("cpu"))
        if self.skipped.device != device or self.skipped.is_inference():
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


def write(of_params: torch.Tensor | None, outcomes: Sequence[Outcome], anew: bool = True) -> None:
    """Slice by slice: an index tensor would have to be sent to the device in every step."""
    if of_params is None:
        return
    if anew:
        of_params.fill_(NOT_STEPPED)
    for batch, values in outcomes:
        indices, start = batch.indices, 0
        ends = [len(indices)]
        if indices[-1] - indices[0] >= len(indices):
            ends = [i for i in range(1, len(indices)) if indices[i] != indices[i - 1] + 1] + ends
        for end in ends:
            first = batch.first_number + indices[start]
            of_params[first : first + end - start].copy_(values[start:end])
            start = end
