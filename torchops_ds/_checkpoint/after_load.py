"""What a load must do again if the model is loaded after the optimizer.

Three things in a checkpoint depend on the weights:

- Extra bits that become masters only say how far a weight lies from its bfloat16 value.
- The authors' Schedule-Free saves `z`, and we keep how far that lies from the weight.
- The Trainer saves the model first, and only saving the optimizer makes an AdamWorker deliver its
  last update. So that state also holds the new weight, beside a sum that tells the old one from
  any other.
"""

from collections.abc import Mapping

import torch

from .. import _shards
from .._codecs import EXTRA_BITS, MASTER
from .._codecs.base import RUN
from .._rules.schedule_free import OFFSET, POINT
from .._state.entries import State
from .._state.specs import LOW_BITS
from .._tensors import row_major_blocks

States = Mapping[torch.Tensor, State]

_NEW_WEIGHT, _OLD_SUM = "late_weight", "sum_of_earlier_weight"
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_of_bits(weight: torch.Tensor) -> int:
    return int(weight.detach().view(_INTEGERS[weight.itemsize]).sum(dtype=torch.int64))


def with_new_weight(state: State, weight: torch.Tensor, old_sum: int) -> State:
    return {**state, _NEW_WEIGHT: weight.detach(), _OLD_SUM: old_sum}


class AfterLoad:
    """Kept from a load until the next step."""

    def __init__(self, saved: States, restored: States) -> None:
        """It takes the new weights and each `z` out of the `restored` states."""
        self._points = {
            param: (
                _shards.part_for(param, _shards.split_like(param, z)).to("cpu", copy=True),
                factor,
            )
            for param, state in restored.items()
            if POINT in state
            for z, factor in [state.pop(POINT)]
        }
        self._new_weights = {
            param: (state.pop(_NEW_WEIGHT), state.pop(_OLD_SUM))
            for param, state in restored.items()
            if _OLD_SUM in state
        }
        self._extra_bits = {
            param: (codec, _shards.part_for(param, state[codec.key]).to("cpu", copy=True))
            for param, state in saved.items()
            for codec in EXTRA_BITS.values()
            if codec.key in state and MASTER.key in restored[param]
        }

    @torch.no_grad()
    def apply(self, states: States) -> None:
        """Doing it twice does no harm."""
        for param, (weight, old_sum) in self._new_weights.items():
            fits = type(param.data) is torch.Tensor and weight.shape == param.shape
            if fits and sum_of_bits(param) == old_sum:
                param.copy_(weight)
        for param, (codec, extra) in self._extra_bits.items():
            master, weight = states.get(param, {}).get(MASTER.key), _shards.local(param)
            if master is None or weight.dtype != torch.bfloat16 or weight.shape != extra.shape:
                continue
            for block in row_major_blocks(weight.shape, RUN):
                old = _shards.local(master)[block]
                now = weight[block].to(old.device)
                new = codec.as_master(now, extra[block].to(old.device))
                old.copy_(torch.where(old.bfloat16() == now, old, new))
        for param, (z, factor) in self._points.items():
            state, weight = states.get(param, {}), _shards.local(param)
            if OFFSET not in state or weight.shape != z.shape:
                continue
            offset, codec = _shards.local(state[OFFSET]), LOW_BITS.found_in(state)
            for block in row_major_blocks(weight.shape, RUN):
                whole = weight[block].cpu()
                if codec is not None:
                    whole = codec.whole(whole, _shards.local(state[codec.key])[block].cpu())
                wide = torch.promote_types(whole.dtype, torch.float32)
                offset[block] = factor * (z[block].to(wide) - whole.to(wide))
