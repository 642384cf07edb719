"""The values of 8 extra bits for a weight that was never wider than bfloat16.

Bits that start at 0 hide every update from the model until it reaches half of the last place.
Started uniformly at random, the visible weight is an unbiased rounding from the first step.
"""

import functools

import torch

from ..portable import rounding
from . import _shards
from ._conversion import Values, runs_of
from ._scales import RUN

# No usual row length divides it, so rows do not repeat each other.
_PERIOD = 256 * 257
assert RUN <= _PERIOD


@functools.cache
def _table() -> torch.Tensor:
    """Every byte equally often, shuffled, and all of it twice. Reading it beats a hash for each."""
    draws = rounding.draw(torch.empty(_PERIOD, device="cpu"), 0, torch.zeros((), device="cpu"))
    return (draws.argsort(stable=True) % 256 - 128).to(torch.int8).repeat(2)


def extra_bits(param: torch.Tensor, stream: int, on_host: bool) -> Values:
    """The same on replicas, and for any world size. A weight of 0 stays exactly that."""
    weights = runs_of(_shards.local(param).detach())
    first = stream * 0x9E3779B1 + (
        _shards.first_position(param) if _shards.is_sharded(param) else 0
    )
    table_on = functools.cache(_table().to)

    def values(run: slice) -> torch.Tensor:
        weight = weights(run).cpu() if on_host else weights(run)
        start = (first + run.start) % _PERIOD
        bits = table_on(weight.device)[start : start + len(weight)]
        return bits * (weight.isfinite() & (weight != 0))

    return values
