"""The 8-bit state of bitsandbytes and torchao, which is only ever read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _shards
from .._checks import refuse, shape_text
from .base import Array, Entries, Reader, StateCodec, runs_of


class TableCodes(NamedTuple):
    """An element's value is `table[code] * scale`, with a scale for each `block` elements."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int

    def values(self, run: slice) -> Tensor:
        codes = runs_of(self.codes, self.codes)(run)
        blocks = torch.arange(run.start, run.stop, device=codes.device) // self.block
        return self.table.float()[codes.long()] * self.scales.float()[blocks]


class Imported(StateCodec):
    """Its one entry is a TableCodes. A load converts that a run at a time, so no whole float32 copy
    of the state is made."""

    def __init__(self, name: str) -> None:
        super().__init__(Array(f"{name}_imported", torch.uint8))

    def checked(self, owner: str, where: str, entries: Entries, param: Tensor) -> dict[str, Any]:
        codes, table, scales, block = entries[self.key]
        blocks, shapes = -(-codes.numel() // block), (param.shape, _shards.local(param).shape)
        if codes.dtype != torch.uint8 or codes.shape not in shapes:
            expected = f"uint8 codes of shape {shape_text(param.shape)} (like its parameter)"
            refuse(owner, where, expected, f"{codes.dtype} of shape {shape_text(codes.shape)}")
        if (table.shape, scales.shape) != ((256,), (blocks,)):
            got = f"shapes {shape_text(table.shape)} and {shape_text(scales.shape)}"
            refuse(owner, where, f"a table of 256 values and {blocks} scales", got)
        return {}

    def values(self, entries: Entries, param: Tensor) -> Reader:
        found = entries[self.key]
        if found.codes.shape == _shards.local(param).shape:
            return found.values
        whole = found.values(slice(0, param.numel())).view(param.shape)
        return runs_of(param, _shards.split_where_it_is(param, whole))
