"""The Newton-Schulz iteration `X <- P X`, where `P = a + b R + c R R` and `R = X X'`.

Note [Steps on the Gram matrix]
The next `R` is `P R P`, so a wide matrix can take several steps on the small square alone, and meet
the product of their `P` once. But rounding gives `R` small negative eigenvalues, which each step
multiplies by `a a`, and the product holds its small factors beside ones of `a` to the power of the
steps. So such a stretch has two steps. The last may have three, as nothing amplifies its error, but
not in bfloat16: there a gradient of low rank would give an update of up to twice the size.

Every product is given its `out`, which keeps autocast away from it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _C
from .iteration import Iteration

# With fewer rows the products are cheap, and too few rounding errors meet to cancel.
_FEWEST_ROWS_IN_16_BITS = 128
_LARGEST_SLOPE_ON_GRAM = 3.6
# Zeros fill a matrix up to it, and change no result. Libraries sum unaligned rows in another order.
_ALIGNMENT = 8
_PANELS, _NARROWEST_PANEL = 3, 128
# A batch takes about as long as the calls that it spares.
_BATCH_ELEMENTS, _BATCH_ELEMENTS_ON_A_GPU, _LARGEST_BATCH = 1 << 16, 1 << 24, 16
_GPUS = ("cuda", "xpu", "mps")


def fast_dtype(device: torch.device) -> torch.dtype:
    """No value here leaves float16's range, and it has three more bits than bfloat16."""
    if device.type == "cpu":
        is_fast = _C.instruction_set() == "avx512_bf16" and torch.backends.mkldnn.is_available()
        return torch.bfloat16 if is_fast else torch.float32
    return torch.float16 if device.type in _GPUS else torch.float32


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right, out=left.new_empty(*left.shape[:2], right.size(2)))


def _added(term: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1) -> Tensor:
    return torch.baddbmm(term, left, right, beta=beta, alpha=alpha, out=term.new_empty(term.shape))


def _symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """`alpha * left @ right + beta * left`, which must be symmetric. A CPU mirrors a third."""

    def part(rows: slice, columns: slice) -> Tensor:
        factors = left[:, rows], right[:, :, columns]
        return _added(left[:, rows, columns], *factors, beta, alpha) if beta else _product(*factors)

    size = left.size(1)
    width = -(-size // (_PANELS * 32)) * 32
    if not left.is_cpu or width < _NARROWEST_PANEL:
        result = part(slice(None), slice(None))
    else:
        result = left.new_empty(len(left), size, size)
        for first in range(0, size, width):
            rows = slice(first, first + width)
            result[:, rows, first:] = panel = part(rows, slice(first, None))
            result[:, first + width :, rows] = panel[:, :, width:].mT
    return result if beta or alpha == 1 else result.mul_(alpha)


def _stretches(iteration: Iteration, dtype: torch.dtype, rows: int, columns: int) -> list[int]:
    """Their lengths. See Note [Steps on the Gram matrix]."""
    steps, slope = iteration.ns_steps, abs(iteration.ns_coefficients[0])
    if 2 * columns <= 3 * rows or slope > _LARGEST_SLOPE_ON_GRAM or steps < 2:
        return [1] * steps
    if dtype == torch.bfloat16:
        return [2] * (steps // 2) + [1] * (steps % 2)
    return [2] * (steps // 2 - 1) + [2 + steps % 2]


def _iterate(x: Tensor, iteration: Iteration) -> Tensor:
    a, b, c = iteration.ns_coefficients
    for length in _stretches(iteration, x.dtype, *x.shape[1:]):
        gram = _symmetric(x, x.mT)
        # `a` joins the sums in float32: on a diagonal of 16 bits it would drown the rest.
        factor = _symmetric(gram, gram, b, c)
        if length == 1:
            x = _added(x, factor, x, a)
            continue
        total = factor
        for done in range(length - 1):
            half = _symmetric(gram, factor, a)
            gram = _symmetric(half, factor, a)
            if not done:  # only now, as it is still `factor`
                total.diagonal(dim1=1, dim2=2).add_(a)
            factor = _symmetric(gram, gram, b, c)
            total = _symmetric(total, factor, a)
        x = _product(total, x)
    return x


def _normalize_(x: Tensor, eps: float) -> Tensor:
    """`x / max(norm, eps)`. The largest element goes first, so that no square leaves the range."""
    tiny = torch.finfo(x.dtype).tiny
    largest = torch.maximum(x.amax((1, 2), True), -x.amin((1, 2), True)).clamp_(min=tiny)
    of_rows = torch.linalg.vector_norm(x.div_(largest), dim=2)
    norm = torch.linalg.vector_norm(of_rows, dim=1)[:, None, None]
    return x.div_(torch.maximum(norm, torch.full_like(norm, eps).div_(largest)).clamp_(min=tiny))


def _batch_size(device: torch.device, numel: int) -> int:
    """A library may sum in another order in a batch of another size. So the size follows from the
    shape alone, with zeros to fill it, and no bit depends on a matrix's company."""
    elements = _BATCH_ELEMENTS_ON_A_GPU if device.type in _GPUS else _BATCH_ELEMENTS
    return min(max(elements // numel, 1), _LARGEST_BATCH)


def _wide_shape(direction: Tensor) -> list[int]:
    return sorted([len(direction), math.prod(direction.shape[1:])])


def _place_of(direction: Tensor, padded: Tensor) -> Tensor:
    rows, columns = _wide_shape(direction)
    wide = padded[:rows, :columns]
    return (wide if rows == len(direction) else wide.mT).view(direction.shape)


def _matrices_in(tensor: Tensor, iteration: Iteration) -> list[Tensor]:
    if tensor.dim() == 2 or not iteration.is_stacked:
        return [tensor]
    return [matrix for layer in tensor.unbind() for matrix in _matrices_in(layer, iteration)]


def orthogonalize_(directions: Sequence[Tensor], iterations: Sequence[Iteration]) -> None:
    """Replace each by its update, with the factor of `adjust_lr_fn`."""
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for tensor, iteration in zip(directions, iterations, strict=True):
        for direction in _matrices_in(tensor, iteration) if tensor.numel() else ():
            sides = (-(-side // _ALIGNMENT) * _ALIGNMENT for side in _wide_shape(direction))
            alike[(*sides, direction.dtype, direction.device, iteration)].append(direction)
    for (rows, columns, dtype, device, iteration), members in alike.items():
        may_narrow = dtype == torch.float32 and rows >= _FEWEST_ROWS_IN_16_BITS
        size = _batch_size(device, rows * columns)
        for first in range(0, len(members), size):
            batch = members[first : first + size]
            x = torch.zeros(size, rows, columns, dtype=dtype, device=device)
            for direction, matrix in zip(batch, x, strict=False):
                _place_of(direction, matrix).copy_(direction)
            x = _normalize_(x, iteration.eps).to(fast_dtype(device) if may_narrow else dtype)
            for direction, matrix in zip(batch, _iterate(x, iteration), strict=False):
                direction.copy_(_place_of(direction, matrix))
                factor = iteration.rate_factor(len(direction), math.prod(direction.shape[1:]))
                if factor != 1:
                    direction.mul_(factor)
