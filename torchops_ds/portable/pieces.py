"""Cuts a parameter's operands into pieces, so that a rule's temporaries stay small."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from .._state.codecs.base import blocks_of
from .._stores.task import cut_into_runs
from .operands import Operands, Sizes

ROW = 128
"""The length of a compiled piece's rows, which is a whole number of every codec's blocks."""


def pieces(t: Operands, most: int, in_rows: bool = False) -> Iterator[Operands]:
    """Of at most `most` elements, in the order in which those draw their random bits.

    With `in_rows`, what is contiguous comes as `in_compiled_shapes` cuts it.
    """
    tensors = [x for x in (t.param, t.raw_grad, t.master, t.copy, *t.stored) if x is not None]
    # Blocks and factors count in row-major order, and a strided tensor's rows end elsewhere.
    stays_whole = t.is_row_major() and not all(each.is_contiguous() for each in tensors)
    if stays_whole or (t.param.numel() <= most and not in_rows) or not t.param.numel():
        yield t
        return
    first, sizes = t.first, t.whole or Sizes(t.param.numel(), *(1, 1, *t.param.shape)[-2:])
    for run in cut_into_runs(tensors, t.param, most):
        for param, grad, *others in in_compiled_shapes(run) if in_rows else [run]:
            span = slice(first - t.first, first - t.first + param.numel())
            master, copy = (x if x is None else others.pop(0) for x in (t.master, t.copy))
            scales = [
                each if each is None else each.view(-1)[blocks_of(span, codec.block)]
                for each, codec in zip(t.scales, t.codecs, strict=False)
            ]
            piece = replace(t, param=param, raw_grad=grad, master=master, copy=copy)
            piece.stored, piece.scales, piece.first, piece.whole = others, scales, first, sizes
            yield piece
            first += param.numel()


def in_compiled_shapes(run: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """A matrix of whole rows, and what is left as vectors of at most one row.

    One graph serves all sizes of each, as Dynamo singles out only a size of 0 or 1.
    """
    if not all(each.is_contiguous() for each in run):
        yield run
        return
    count = run[0].numel()
    body = count // ROW * ROW if count >= 2 * ROW else 0
    if body:
        yield [(each if body == count else each.view(-1)[:body]).view(-1, ROW) for each in run]
    for first in range(body, count, ROW):
        yield [each.view(-1)[first : first + ROW] for each in run]


def has_rows(piece: Operands) -> bool:
    """Whether it is such a matrix."""
    return piece.param.dim() == 2 and piece.param.size(1) == ROW and has_a_compiled_shape(piece)


def has_a_compiled_shape(piece: Operands) -> bool:
    is_cut = piece.whole is not None and piece.param.numel() > 1
    return is_cut and all(each.is_contiguous() for each in piece.tensors())
