"""For a checkpoint whose model was saved before the last update had reached it.

The Trainer saves the model first, and only saving the optimizer makes an AdamWorker deliver. So
that state also holds the new weight, beside a sum that tells the old one from any other.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ._checkpoint import State

Notes = dict[torch.Tensor, tuple[torch.Tensor, int]]

_WEIGHT, _SUM = "late_weight", "sum_of_earlier_weight"
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_of_bits(weight: torch.Tensor) -> int:
    return int(weight.detach().view(_INTEGERS[weight.itemsize]).sum(dtype=torch.int64))


def noted(state: State, weight: torch.Tensor, earlier_sum: int) -> State:
    return {**state, _WEIGHT: weight.detach(), _SUM: earlier_sum}


def weight_beside(state: Mapping[str, Any], param: torch.Tensor) -> torch.Tensor:
    """The one that the extra bits in `state` belong to."""
    late = state.get(_WEIGHT)
    return late if late is not None and _fits(late, param) and late.dtype == param.dtype else param


def _fits(weight: torch.Tensor, param: torch.Tensor) -> bool:
    return type(param.data) is torch.Tensor and weight.shape == param.shape


def take_notes(states: Mapping[torch.Tensor, State]) -> Notes:
    """They leave the states."""
    return {
        p: (state.pop(_WEIGHT), state.pop(_SUM)) for p, state in states.items() if _SUM in state
    }


def deliver(notes: Notes) -> None:
    """To each parameter that is still the weight before its late one."""
    for param, (weight, earlier_sum) in notes.items():
        if _fits(weight, param) and sum_of_bits(param) == earlier_sum:
            param.detach().copy_(weight)
