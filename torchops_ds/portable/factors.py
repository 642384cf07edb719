"""Adafactor's statistics and factors. See Note [Factored rules] in csrc/ops/common/factors.h."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .scalars import Scalar, Scalars
from .values import Values

_RUN = 1 << 22


def eps1(s: Scalars, dtype: torch.dtype) -> Scalar:
    if not s.default_eps1:
        return s.eps1
    return torch.finfo(dtype).eps if s.relative_step else 1e-30


def square_sums(grad: Tensor, s: Scalars) -> list[Tensor]:
    """Of each row and each column, shaped like the statistics. A vector has only its squares."""
    dtype = torch.promote_types(grad.dtype, torch.float32)

    def squares(part: Tensor) -> Tensor:
        return (part.to(dtype) * s.grad_shrink * s.grad_factor).square_()

    if grad.dim() < 2:
        return [squares(grad)]
    parts = grad.split(max(1, _RUN // max(1, math.prod(grad.shape[1:]))))
    sums = [(x.sum(-1, keepdim=True), x.sum(-2, keepdim=True)) for x in map(squares, parts)]
    of_rows, of_columns = (torch.cat(each) for each in zip(*sums, strict=True))
    return [of_rows, of_columns.sum(0, keepdim=True) if grad.dim() == 2 else of_columns]


def advance(
    statistics: Sequence[Tensor], sums: Sequence[Tensor], count: Tensor, s: Scalars
) -> list[Tensor]:
    """Advance one tensor's statistics in place, and return its factors."""
    if not all(each.numel() for each in statistics):
        return [torch.ones_like(each) for each in statistics]
    taken, eps = count**s.beta2_decay, eps1(s, count.dtype)
    lengths = [statistics[1].size(-1), statistics[0].size(-2)] if len(statistics) == 2 else [1]
    for statistic, total, length in zip(statistics, sums, lengths, strict=True):
        mean = total / length + (0 if s.relative_step else eps)
        statistic.copy_(s.unless_skipped((1 - taken) * statistic + taken * mean, statistic))
    *of_rows, of_columns = statistics
    means = [
        each.mean(-2, keepdim=True).clamp(min=eps if s.relative_step else 0) for each in of_rows
    ]
    return [*(m.sqrt() / x.sqrt() for m, x in zip(means, of_rows, strict=True)), of_columns.rsqrt()]


def with_factors(t: Values) -> Values:
    sums = square_sums(t.operands.grad, t.scalars)
    made = advance(t.statistics(), sums, t.count, t.scalars)
    return replace(t, operands=t.operands._replace(state=[*made, *t.operands.state[len(made) :]]))


def direction(t: Values) -> Tensor:
    """The gradient over the root of its variance, for a whole tensor or a piece of one."""
    s, grad, (*of_rows, of_columns) = t.scalars, t.grad(), t.statistics()
    if t.whole is None:
        factor = of_rows[0] * of_columns if of_rows else of_columns
    else:
        index = (
            torch.arange(grad.numel(), device=grad.device).view(grad.shape) + t.operands.position
        )
        row = index // t.whole.columns
        factor = of_columns.take(row // t.whole.rows * t.whole.columns + index % t.whole.columns)
        factor = of_rows[0].take(row) * factor if of_rows else factor
    least, tiny = eps1(s, grad.dtype) if s.relative_step else 0, torch.finfo(grad.dtype).tiny
    largest = 1 / (least.clamp(min=tiny) if isinstance(least, Tensor) else max(least, tiny))
    return grad * factor.clamp(max=largest)
