"""Extra bits that a load has turned into masters, kept until the next step.

They only say how far a weight lies from its bfloat16 value. If the model is loaded after the
optimizer, the masters were made of the wrong weights, and must be made again.
"""

from collections.abc import Mapping

import torch

from ..swap._memory import row_major_blocks
from . import _conversion, _shards
from ._checkpoint import State
from ._encoding import EXTRAS, MASTER
from ._scales import RUN

Bits = dict[torch.Tensor, torch.Tensor]


def take_bits(saved: Mapping[torch.Tensor, State], restored: Mapping[torch.Tensor, State]) -> Bits:
    """Copies, on the host."""
    return {
        param: _conversion.shard_of(param, state[name]).to("cpu", copy=True)
        for param, state in saved.items()
        for name in EXTRAS.values()
        if name in state and MASTER in restored[param]
    }


@torch.no_grad()
def renew(bits: Bits, states: Mapping[torch.Tensor, State]) -> None:
    """Wherever a weight is no longer its master's nearest."""
    for param, extra in bits.items():
        master, weight = states.get(param, {}).get(MASTER), _shards.local(param)
        if master is None or weight.dtype != torch.bfloat16 or weight.shape != extra.shape:
            continue
        for block in row_major_blocks(weight.shape, RUN):
            old = _shards.local(master)[block]
            now = weight[block].to(old.device)
            new = _conversion.as_master(now, extra[block].to(old.device))
            old.copy_(torch.where(old.bfloat16() == now, old, new))
