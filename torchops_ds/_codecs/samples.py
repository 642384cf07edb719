"""A state that is kept only for every so manyth element, counted through the whole tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _shards
from .._checks import refuse, shape_text
from .._torch.tensors import dtensor_like
from .base import Array, Entries, Reader, StateCodec, expect_like, runs


class Samples(StateCodec):
    """A vector of floats for each shard, whose last may be spare. Shards must be of whole rows."""

    name, draws = "floats", False

    def __init__(self, key: str, dtype: torch.dtype, period: int) -> None:
        super().__init__(Array(key, dtype, period))
        self.period, self.block = period, 1  # no piece is cut of it, so it sets no layout

    def places(self, param: Tensor) -> range:
        """Of the samples among the elements of this rank's shard."""
        first = -_shards.first_position(param) % self.period
        return range(first, _shards.local(param).numel(), self.period)

    def needs_conversion(self, entries: Entries) -> bool:
        array = entries.get(self.key)
        return isinstance(array, Tensor) and array.dtype != self.arrays[0].dtype

    def fill(self, arrays: Sequence[Tensor], param: Tensor, values: Reader) -> None:
        places, done = self.places(param), 0
        for run in runs(places.stop):
            taken = values(run)[(places.start - run.start) % self.period :: self.period]
            arrays[0][done : (done := done + len(taken))] = taken

    def checked(self, owner: str, where: str, entries: Entries, param: Tensor) -> dict[str, Any]:
        name, value = f"{where}[{self.key!r}]", entries[self.key]
        expect_like(owner, name, value, _shards.local(param), self.arrays[0])
        return {self.key: value}

    def shardable(self, entries: Entries, param: Tensor) -> dict[str, Tensor]:
        """A table with a row for each of the parameter's."""
        samples, (rows, width) = entries[self.key], self._table_shape(_shards.local(param))
        starts = torch.arange(rows, device=samples.device) * math.prod(param.shape[1:])
        firsts = (starts - self.places(param).start + self.period - 1) // self.period
        numbers = firsts[:, None] + torch.arange(width, device=samples.device)
        table = samples[numbers.clamp_(max=len(samples) - 1)]
        is_sharded = _shards.is_sharded(param)
        return {
            self.key: dtensor_like(param, table, self._table_shape(param)) if is_sharded else table
        }

    def from_checkpoint(
        self, owner: str, where: str, entries: Entries, param: Tensor
    ) -> dict[str, Any]:
        saved, places = entries[self.key], self.places(param)
        shapes = [self.arrays[0].shape_beside(param.shape), self._table_shape(param)]
        if not (torch.is_tensor(saved) and saved.is_floating_point() and saved.shape in shapes):
            expected = f"floats of shape {' or '.join(map(shape_text, shapes))} (by slice_p)"
            refuse(owner, f"{where}[{self.key!r}]", expected, getattr(saved, "shape", saved))
        if saved.dim() == 1:
            first = -(-_shards.first_position(param) // self.period)
            own = saved[first : first + len(places)]
        else:
            table, length = (
                _shards.local(_shards.split_like(param, saved)),
                math.prod(param.shape[1:]),
            )
            at = torch.arange(len(places), device=table.device) * self.period + places.start
            own = table[at // max(length, 1), at % max(length, 1) // self.period]
        spare = -(-places.stop // self.period) - len(own)
        return {self.key: torch.cat([own, own.new_zeros(spare)]) if spare else own}

    def _table_shape(self, tensor: Tensor) -> tuple[int, int]:
        return (*tensor.shape, 1)[0], -(-math.prod(tensor.shape[1:]) // self.period)
