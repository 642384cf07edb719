"""For a checkpoint whose model was saved before the last update had reached it.

The Trainer saves the model first, and only saving the optimizer makes an AdamWorker deliver. So
that state also holds the new weight, beside a sum that tells the old one from any other.
"""

import torch

from ._checkpoint import State

_WEIGHT, _SUM = "late_weight", "sum_of_earlier_weight"
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_of_bits(weight: torch.Tensor) -> int:
    return int(weight.detach().view(_INTEGERS[weight.itemsize]).sum(dtype=torch.int64))


def noted(state: State, weight: torch.Tensor, earlier_sum: int) -> State:
    return {**state, _WEIGHT: weight.detach(), _SUM: earlier_sum}


def take_from(state: State, param: torch.Tensor) -> torch.Tensor | None:
    """Remove the note. Returns the weight, if `param` is still the one before it."""
    weight, earlier_sum = state.pop(_WEIGHT, None), state.pop(_SUM, None)
    fits = weight is not None and weight.shape == param.shape and type(param.data) is torch.Tensor
    return weight if fits and earlier_sum == sum_of_bits(param) else None
