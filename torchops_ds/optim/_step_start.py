"""What must happen before each compiled step that is traced through the list ops."""

import weakref
from typing import Any

from .. import _C
from .. import _torch_internals as internals
from ._seeds import Seed


class StepStart(_C.Computed):
    """Reading `value` begins a step, and gives each group's seed.

    See Note [Computed inputs]. A graph cannot take the seeds from the groups, which Dynamo has
    read by the time that they are chosen.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)

    @internals.never_traced
    def compute(self) -> tuple[Seed, ...] | None:
        try:
            with self._optimizer._lock:
                self._optimizer._begin_step()
        except (ValueError, RuntimeError):  # a guard cannot raise; tracing the step anew will
            return None
        return tuple(group["rounding_seed"] for group in self._optimizer.param_groups)
