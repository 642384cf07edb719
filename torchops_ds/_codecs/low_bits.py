"""What a 16-bit weight cannot hold of its value: a float32 master, or extra bits of mantissa."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _shards
from . import random_bits
from .base import Array, Codec, Entries, Reader, runs_of

# No usual row length divides it, so the random starts of two rows differ.
_PERIOD = 256 * 257
_INFINITY = 0x7F80


class LowBits(Codec):
    def __init__(self, name: str, key: str, dtype: torch.dtype) -> None:
        super().__init__(Array(key, dtype), list_name="master_params")
        self.name = name

    def whole(self, weight: Tensor, stored: Tensor) -> Tensor:
        """The float32 weight that a step goes on from."""
        raise NotImplementedError

    def exported(self, weight: Tensor, stored: Tensor) -> Tensor:
        """The whole weight, as a user gets it."""
        return self.whole(weight, stored)

    def imported(self, whole: Tensor) -> tuple[Tensor, Tensor]:
        """The values for the weight and for the array, from a user's float32 weight."""
        raise NotImplementedError


class Master(LowBits):
    def whole(self, weight: Tensor, stored: Tensor) -> Tensor:
        # See Note [Stale masters] in csrc/ops/common/element.h.
        # By their bits, as Inductor would compare the floats without rounding the master first.
        is_current = stored.to(weight.dtype).view(torch.int16) == weight.view(torch.int16)
        return torch.where(is_current, stored, weight.float())

    def imported(self, whole: Tensor) -> tuple[Tensor, Tensor]:
        return whole, whole

    def start(self, param: Tensor, first_value: float, sequence: int, on_host: bool) -> Tensor:
        return param

    def converted(self, other: "ExtraBits", entries: Entries, param: Tensor) -> Reader | None:
        if param.dtype != torch.bfloat16:
            return None
        weights, extras = runs_of(param, param), runs_of(param, entries[other.key])
        return lambda run: other.as_master(weights(run), extras(run).to(param.device))


class ExtraBits(LowBits):
    """An integer that is added to the bits of the bfloat16 weight, widened to float32."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        super().__init__(f"extra_{count}_bits", f"extra_{count}_bits", dtype)
        self._dtype, self.dropped, self.draws = dtype, 16 - count, count < 16

    def whole(self, weight: Tensor, stored: Tensor) -> Tensor:
        wide = weight.float()
        whole = (wide.view(torch.int32) + (stored.int() << self.dropped)).view(torch.float32)
        return torch.where(whole == whole, whole, wide)

    def split(self, whole: Tensor, bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weight and its extra bits, as a step stores them. Ties go away from 0."""
        last_place = 1 << self.dropped
        dither = last_place // 2 if bits is None else (bits & last_place - 1).int()
        total = torch.where(whole == whole, whole, torch.nan).view(torch.int32) + dither
        weight = (total + 0x8000) & -0x10000
        return weight.view(torch.float32).bfloat16(), (total - weight >> self.dropped).to(
            self._dtype
        )

    def as_master(self, weight: Tensor, stored: Tensor) -> Tensor:
        """The whole weight, moved by float32's last place where torch would round it elsewhere."""
        whole = self._unless_pruned(weight, stored)
        # The lowest extra bits are a tie, which torch breaks away from a weight that is odd.
        is_lowest = ~stored.clamp(max=torch.iinfo(self._dtype).min + 1) & 1
        whole.view(torch.int32).add_(weight.view(torch.int16) & is_lowest)
        return whole

    def exported(self, weight: Tensor, stored: Tensor) -> Tensor:
        return (self.as_master if self.dropped else self._unless_pruned)(weight, stored)

    def _unless_pruned(self, weight: Tensor, stored: Tensor) -> Tensor:
        """Bits beside a weight of 0 are left from before an edit, or stand for less than 1e-40."""
        kept = stored * _magnitude(weight).clamp_(max=1).to(self._dtype)
        whole = torch.empty_like(weight, dtype=torch.float32)
        torch.ops.deepspeed.decode_state_.default(self.name, [whole], [weight], [kept])
        return whole

    def imported(self, whole: Tensor) -> tuple[Tensor, Tensor]:
        # Only a step's way of breaking ties keeps 16 bits exact.
        return (whole.bfloat16(), self._rest_of(whole)) if self.dropped else self.split(whole)

    def start(self, param: Tensor, first_value: float, sequence: int, on_host: bool) -> Any:
        """Bits that start at 0 hide every update from the model until it reaches half of the last
        place. Started at random, the visible weight is an unbiased rounding from the first step.
        The bits are the same on replicas and for any world size, and a weight of 0 stays 0."""
        if not self.draws:
            return 0
        weights, table_on = runs_of(param, param), functools.cache(_shuffled_bytes_on)
        first = sequence * 0x9E3779B1 + _shards.first_position(param)

        def values(run: slice) -> Tensor:
            weight = weights(run).cpu() if on_host else weights(run)
            period = table_on(weight.device)[(first + run.start) % _PERIOD :][:_PERIOD]
            bits = period.expand(-(-len(weight) // _PERIOD), -1).reshape(-1)[: len(weight)]
            size = _magnitude(weight)  # comparing floats takes several times as long
            return bits * size.minimum(_INFINITY - size).clamp_(0, 1).to(torch.int8)

        return values

    def converted(self, other: LowBits, entries: Entries, param: Tensor) -> Reader:
        """It does not look at the weights, as the model may be loaded later."""
        saved = runs_of(param, entries[other.key])
        if isinstance(other, ExtraBits):
            return lambda run: self._nearest(saved(run).int() << other.dropped)
        return lambda run: self._rest_of(saved(run).float())

    def _rest_of(self, whole: Tensor) -> Tensor:
        return self._nearest(whole.view(torch.int32) - whole.bfloat16().float().view(torch.int32))

    def _nearest(self, rest: Tensor) -> Tensor:
        """`rest` counts float32's last places."""
        limits = torch.iinfo(self._dtype)
        nearest = rest + (1 << self.dropped) // 2 >> self.dropped
        return nearest.clamp(limits.min, limits.max).to(self._dtype)


def _magnitude(weight: Tensor) -> Tensor:
    """The bits of a bfloat16 without its sign."""
    return weight.view(torch.int16) & 0x7FFF


@functools.cache
def _shuffled_bytes() -> Tensor:
    """Every byte equally often, and all of that twice. Reading it beats a hash for each weight."""
    draws = random_bits.draw(torch.empty(_PERIOD, device="cpu"), 0, torch.zeros((), device="cpu"))
    return (draws.argsort(stable=True) % 256 - 128).to(torch.int8).repeat(2)


_copies: weakref.WeakValueDictionary[torch.device, Tensor] = weakref.WeakValueDictionary()


def _shuffled_bytes_on(device: torch.device) -> Tensor:
    """One copy for all parameters that start together."""
    if (table := _copies.get(device)) is None:
        table = _copies[device] = _shuffled_bytes().to(device)
    return table


MASTER = Master("master", "master_param", torch.float32)
EXTRA_BITS = {8: ExtraBits(8, torch.int8), 16: ExtraBits(16, torch.int16)}
LOW_BITS_BY_NAME: dict[str, LowBits] = {each.name: each for each in (MASTER, *EXTRA_BITS.values())}
