"""Counts skipped steps where the parameters are, and warns when training has stalled."""

import math
import warnings

import torch

WINDOW = 50
"""So many skipped steps in a row are more than a GradScaler needs to find its scale."""


class SkipWatch:
    """Looks at the count once in WINDOW steps, and on CUDA does not wait for it even then."""

    def __init__(self, owner: str, count: int) -> None:
        self._owner, self._steps, self._stalled = owner, 0, False
        self._last_count = count
        self._window = WINDOW  # the steps between the last two looks
        self._arriving: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def observe(self, count: torch.Tensor) -> None:
        if count.is_meta or (count.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        self._steps += 1
        if self._arriving is not None:
            if self._arriving[1].query():
                (arrived, _), self._arriving = self._arriving, None
                self._judge(int(arrived))
        elif self._steps >= WINDOW:
            self._window, self._steps = self._steps, 0
            if count.is_cuda:
                copy = count.to("cpu", non_blocking=True)
                self._arriving = copy, torch.cuda.current_stream(count.device).record_event()
            else:
                self._judge(int(count))

    def _judge(self, count: int) -> None:
        was_stalled, self._stalled = self._stalled, count - self._last_count >= self._window
        self._last_count = count
        if self._stalled and not was_stalled:
            warnings.warn(
                f"{self._owner}: no weight has moved for {self._window} steps in a row, as each "
                f"had a gradient or a gradient norm that was inf or NaN (skipped_steps is {count})",
                RuntimeWarning,
                stacklevel=1,
            )


def count_if_skipped(
    count: torch.Tensor, watch: SkipWatch, found_inf: torch.Tensor | None, norm: torch.Tensor | None
) -> None:
    """The test that the kernels make, once for the whole step."""
    verdicts = [] if found_inf is None else [found_inf == 0]
    verdicts += [] if norm is None else [norm < math.inf]
    if not verdicts:
        return
    first, *others = [v.reshape(()).to(count.device, non_blocking=v.is_cpu) for v in verdicts]
    count.add_(~(first & others[0]) if others else ~first)
    if not torch.compiler.is_compiling():  # a graph looks at the start of its next step
        watch.observe(count)
