"""Scales in the forms that checkpoints have them. See docs/reference/formats.md.

Blocks are counted within a rank's shard, so a list of their scales means nothing to another
world size. A checkpoint that may be cut anew spreads them over the parameter's rows instead.
"""

import math
from typing import Any, NamedTuple

import torch

from .. import _shards
from .._checks import dtype_text, refuse, shape_text
from .._torch.tensors import dtensor_like
from .base import blocks_of, runs

BLOCK = 128

STALE = 255
"""No scale is this large. It marks a copy whose codes have moved on."""


def block_count(numel: int) -> int:
    return -(-numel // BLOCK)


def for_each_element(scales: torch.Tensor, numel: int) -> torch.Tensor:
    return scales.unsqueeze(1).expand(-1, BLOCK).reshape(-1)[:numel]


def _shape_by_rows(shape: torch.Size) -> tuple[int, int] | None:
    """A row has its place in its first block, and the scales of all blocks that it can touch."""
    length = math.prod(shape[1:])
    width = 1 + block_count(length + BLOCK - 1)
    return (shape[0], width) if width < length else None


def _keeps_rows_whole(param: Any) -> bool:
    return all(each.is_replicate() or each.dim == 0 for each in getattr(param, "placements", ()))


def spread(scales: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """A copy of a shard's scales, in a form that is sharded like `param`."""
    local, whole_shape = _shards.local(param), _shape_by_rows(param.shape)
    if whole_shape is None or not _keeps_rows_whole(param):
        return _shards.spread_like(
            param, for_each_element(scales, local.numel()).view(local.shape).clone()
        )
    starts = torch.arange(len(local), device=scales.device)[:, None] * math.prod(local.shape[1:])
    blocks = starts // BLOCK + torch.arange(whole_shape[1] - 1, device=scales.device)
    table = torch.cat(
        [(starts % BLOCK).to(torch.uint8), scales[blocks.clamp_(max=len(scales) - 1)]], 1
    )
    return dtensor_like(param, table, whole_shape) if _shards.is_sharded(param) else table


class Scales(NamedTuple):
    """The scales of a shard's codes, with one for each of its "blocks", "rows" or "elements"."""

    table: torch.Tensor
    form: str = "blocks"
    row_length: int = 0

    def of_elements(self, run: slice) -> torch.Tensor:
        if self.form == "blocks":
            return for_each_element(self.table[blocks_of(run, BLOCK)], run.stop - run.start)
        if self.form == "elements":
            return self.table[run]
        places = torch.arange(run.start, run.stop, device=self.table.device)
        rows, columns = places // self.row_length, places % self.row_length
        return self.table[rows, 1 + (self.table[rows, 0] % BLOCK + columns) // BLOCK]

    def of_blocks(self, numel: int) -> torch.Tensor | None:
        """None if the codes were saved in other blocks, with other scales."""
        if self.form == "blocks":
            return self.table
        found = self.table.new_empty(block_count(numel))
        for run in runs(numel):
            each = self.of_elements(run)
            found[blocks_of(run, BLOCK)] = each[::BLOCK]
            if not torch.equal(each, Scales(found).of_elements(run)):
                return None
        return found


def read(owner: str, name: str, saved: Any, param: Any) -> Scales:
    """This rank's part of a checkpoint's scales."""
    shapes = {"elements": tuple(param.shape), "rows": _shape_by_rows(param.shape)}
    if not _shards.is_sharded(saved):
        shapes["blocks"] = (block_count(param.numel()),)
    is_bytes = isinstance(saved, torch.Tensor) and saved.dtype == torch.uint8
    form = next((f for f, shape in shapes.items() if is_bytes and saved.shape == shape), None)
    if form is None:
        expected = " or ".join(shape_text(shape) for shape in shapes.values() if shape is not None)
        got = type(saved).__name__
        if isinstance(saved, torch.Tensor):
            got = f"{dtype_text(saved.dtype)} of shape {shape_text(saved.shape)}"
        refuse(owner, name, f"uint8 of shape {expected}", got)

    if _shards.local(saved).numel() and _shards.local(saved).max() == STALE:
        expected = "the scales of its codes (save or copy a state dict before the next step)"
        refuse(owner, name, expected, "those of an earlier step")

    if _shards.is_sharded(saved) and saved.placements != getattr(param, "placements", None):
        saved = _shards.gathered(saved)
    row_length = math.prod(param.shape[1:])
    if (
        _shards.is_sharded(param)
        and form != "elements"
        and not (form == "rows" and _keeps_rows_whole(param))
    ):
        whole, each = Scales(_shards.local(saved), form, row_length), saved.new_empty(param.numel())
        for run in runs(len(each)):
            each[run] = whole.of_elements(run)
        saved, form = each.view(param.shape), "elements"
    table = _shards.local(_shards.split_like(param, saved))
    return Scales(table.reshape(-1) if form == "elements" else table, form, row_length)
