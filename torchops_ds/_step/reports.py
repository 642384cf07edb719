"""The tensors that a step reports into. They are made ahead: a compiled step sets no attribute."""

import math
from collections.abc import Sequence

import torch

from .._rules.bucket import Bucket, Controls, consecutive_runs
from .._tensors import lasting_tensors
from .._values import Group
from .skips import SkipWatch, count_if_skipped

NOT_STEPPED = -1.0  # no rule reports a negative number


class Reports:
    @lasting_tensors()
    def __init__(self, owner: str, for_each_param: bool, skipped: int = 0) -> None:
        self.watch, self._for_each_param = SkipWatch(owner, skipped), for_each_param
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

    def note_controls(self, controls: Controls) -> None:
        found_inf, norm = controls.get("found_inf"), controls.get("grad_norm")
        if norm is not None:
            self.grad_norm.copy_(norm, non_blocking=norm.is_cpu)
        count_if_skipped(self.skipped, self.watch, found_inf, norm)

    def of_stepped_params(self) -> list[float]:
        values = [] if self.of_params is None else self.of_params.tolist()
        return [value for value in values if value != NOT_STEPPED]


def write(of_params: torch.Tensor, results: Sequence[tuple[Bucket, torch.Tensor | None]]) -> None:
    """Copy what the kernel has returned for each bucket into `of_params`."""
    of_params.fill_(NOT_STEPPED)
    for bucket, result in results:
        assert result is not None
        runs = consecutive_runs(bucket.members)
        for (first, end), part in zip(runs, result.split([b - a for a, b in runs]), strict=True):
            of_params[first:end].copy_(part)
