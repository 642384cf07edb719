"""Scalars that each step advances, such as Prodigy's `d`. Groups keep them, as users log them.

They are tensors beside the state, since only the device knows whether it has skipped a step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._values import Group


def dtype_on(device_type: str) -> torch.dtype:
    """Other devices may lack float64."""
    return torch.float64 if device_type in ("cpu", "cuda") else torch.float32


def place(groups: Sequence[Group], names: Sequence[str], device: torch.device) -> None:
    """Make those entries tensors there. A user or a checkpoint may have put numbers in."""
    dtype = dtype_on(device.type)
    for group in groups:
        for name in names:
            value = group[name]
            if not (torch.is_tensor(value) and (value.device, value.dtype) == (device, dtype)):
                group[name] = torch.full((), float(value), dtype=dtype, device=device)


class Running(NamedTuple):
    groups: Sequence[Group]
    in_place: bool
    """A graph needs that. Otherwise a value that the user has logged must stay as it is."""
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None
    """Over those that step other parameters."""

    def store(self, group: Group, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            if self.in_place:
                group[name].copy_(value)
            else:
                group[name] = value.to(group[name], copy=True)
