"""What the 8-bit codecs share: a code for each element, and a scale for each block of 128."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _shards
from . import scale_tables
from .base import Array, Entries, Reader, StateCodec, blocks_of, runs_of
from .scale_tables import BLOCK, Scales, for_each_element

INFINITY = 0x7F800000
"""The bits of that float32. The largest code stands for it, and for NaN."""


class ScaledCodes(StateCodec):
    def __init__(self, name: str, suffix: str, dtype: torch.dtype) -> None:
        # Under the state's own name, torch's classes would cast the codes to floats.
        arrays = Array(name + suffix, dtype), Array(name + "_scales", torch.uint8, BLOCK)
        super().__init__(*arrays, list_name=f"{name}s")
        self._scales_key = self.arrays[1].key

    def decode_each(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The values of int32 codes, each beside its own scale."""
        raise NotImplementedError

    def decode(self, arrays: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        codes, scales = arrays
        each = for_each_element(scales.reshape(-1), codes.numel()).view(codes.shape)
        return self.decode_each(codes.int(), each.int())

    def values(self, entries: Entries, param: Tensor) -> Reader:
        codes, scales = runs_of(param, entries[self.key]), self._scales_in(entries)

        def read(run: slice) -> Tensor:
            found = codes(run).contiguous()
            if not self.name or scales.form != "blocks":
                return self.decode_each(
                    found.int(), scales.of_elements(run).to(found.device, torch.int32)
                )
            values = torch.empty_like(found, dtype=torch.float32)
            own = scales.table[blocks_of(run, BLOCK)].to(found.device).contiguous()
            torch.ops.deepspeed.decode_state_.default(self.name, [values], [found], [own])
            return values

        return read

    def write(self, arrays: Sequence[Tensor], run: slice, values: Tensor) -> None:
        if not self.name:
            return super().write(arrays, run, values)
        # A file's codes are on the host, and their scales may not be.
        codes, scales = arrays[0][run], arrays[1][blocks_of(run, BLOCK)]
        beside, values = scales.to(codes.device), values.to(codes.device, torch.float32)
        torch.ops.deepspeed.encode_state_.default(self.name, [values], [codes], [beside])
        scales.copy_(beside)

    def copies(self, entries: Entries, param: Tensor) -> list[Tensor] | None:
        scales = self._scales_in(entries).of_blocks(_shards.local(param).numel())
        return None if scales is None else [entries[self.key], scales]

    def from_checkpoint(
        self, owner: str, where: str, entries: Entries, param: Tensor
    ) -> dict[str, Any]:
        key, codes = self._scales_key, self.checked(owner, where, entries, param)
        return {
            **codes,
            key: scale_tables.read(owner, f"{where}[{key!r}]", entries.get(key), param),
        }

    def shardable(self, entries: Entries, param: Tensor) -> dict[str, Tensor]:
        return {self._scales_key: scale_tables.spread(entries[self._scales_key], param)}

    def _scales_in(self, entries: Entries) -> Scales:
        found = entries[self._scales_key]
        return found if isinstance(found, Scales) else Scales(found)


def bits_without_nan(values: Tensor) -> Tensor:
    return torch.where(values == values, values, torch.inf).view(torch.int32)


def largest_of_each_block(sizes: Tensor) -> Tensor:
    if 0 < sizes.numel() <= BLOCK:  # a compiled graph then needs no padding of a varying size
        return sizes.amax(0, keepdim=True)
    return torch.cat([sizes, sizes.new_zeros(-len(sizes) % BLOCK)]).view(-1, BLOCK).amax(1)
