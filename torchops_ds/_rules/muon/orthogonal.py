"""The Newton-Schulz iteration `X <- P X`, where `P = a + b R + c R R` and `R = X X'`.

Note [Steps on the Gram matrix]
The next `R` is `P R P`, so a wide matrix can take several steps on the small square alone, and meet
the product of their `P` once. But rounding gives `R` small negative eigenvalues, which each step
multiplies by `a a`, and the product holds its small factors beside ones of `a` to the power of the
steps. So such a stretch has two steps, and a steep step goes alone. The last stretch may have
three, as nothing amplifies its error, but not in bfloat16: there a gradient of low rank would give
an update of up to twice the size.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import products
from .iteration import Iteration, Triple
from .products import product, symmetric

# With fewer rows the products are cheap, and too few rounding errors meet to cancel.
_FEWEST_ROWS_IN_16_BITS = 128
_LARGEST_SLOPE_ON_GRAM = 3.6
# A GPU's 16-bit products are fast only on sides that are multiples of it. Zeros change no result.
_ALIGNMENT = 8
_BATCH_ELEMENTS_ON_A_GPU = 1 << 24


def _stretches(iteration: Iteration, dtype: torch.dtype, is_wide: bool) -> list[list[Triple]]:
    """The coefficients of each. See Note [Steps on the Gram matrix]."""
    stretches: list[list[Triple]] = []
    for step, triple in enumerate(iteration.triples(), 1):
        longest = 3 if step == iteration.ns_steps and dtype != torch.bfloat16 else 2
        joined = [*stretches[-1], triple] if stretches and is_wide else []
        if 0 < len(joined) <= longest and all(abs(a) <= _LARGEST_SLOPE_ON_GRAM for a, *_ in joined):
            stretches[-1] = joined
        else:
            stretches.append([triple])
    return stretches


def _iterate(x: Tensor, iteration: Iteration) -> Tensor:
    """A tall `x` stays as it lies, and meets `P` from the right."""
    is_tall, (short, long) = x.size(1) > x.size(2), sorted(x.shape[1:])
    for (a, b, c), *others in _stretches(iteration, x.dtype, 2 * long > 3 * short):
        gram = symmetric(x.mT, x) if is_tall else symmetric(x, x.mT)
        # `a` joins the sums in float32: on a diagonal of 16 bits it would drown the rest.
        total = factor = symmetric(gram, gram, b, c)
        for next_a, b, c in others:
            gram = symmetric(symmetric(gram, factor, a), factor, a)
            if total is factor:
                total.diagonal(dim1=1, dim2=2).add_(a * products.unit(x.dtype))
            factor, a = symmetric(gram, gram, b, c), next_a
            total = symmetric(total, factor, a)
        pair = (x, total) if is_tall else (total, x)
        x = product(*pair) if others else product(*pair, x, a)
    return x


def _normalize_(x: Tensor, eps: float, unit: float) -> Tensor:
    """`x / max(norm, eps)`. The largest element goes first, so that no square leaves the range."""
    tiny = torch.finfo(x.dtype).tiny
    largest = torch.maximum(x.amax((1, 2), True), -x.amin((1, 2), True)).clamp_(min=tiny)
    of_rows = torch.linalg.vector_norm(x.div_(largest), dim=2)
    norm = torch.linalg.vector_norm(of_rows, dim=1)[:, None, None]
    norm = torch.maximum(norm, torch.full_like(norm, eps).div_(largest))
    return x.div_(norm.div_(unit).clamp_(min=tiny))


def _matrices_in(tensor: Tensor, iteration: Iteration) -> Iterator[Tensor]:
    """Views, each of which is one matrix once all its dimensions but the first are flattened."""
    if iteration.is_stacked and tensor.dim() > 2:
        for layer in tensor.unbind():
            yield from _matrices_in(layer, iteration)
    else:
        yield from tensor.split(iteration.row_splits or max(tensor.shape), iteration.row_dim)


def _orthogonalize_alike_(
    members: list[Tensor], rows: int, columns: int, iteration: Iteration
) -> None:
    first = members[0]
    may_narrow = first.dtype == torch.float32 and min(rows, columns) >= _FEWEST_ROWS_IN_16_BITS
    dtype = products.fast_dtype(first.device) if may_narrow else first.dtype
    unit, padding = products.unit(dtype), [-side % _ALIGNMENT for side in (columns, rows)]
    # A lone matrix is its own workspace, if it is contiguous.
    x = first if len(members) == 1 else torch.stack(members)
    x = _normalize_(x.reshape(-1, rows, columns).contiguous(), iteration.eps, unit).to(dtype)
    if dtype.itemsize == 2 and any(padding):
        x = torch.nn.functional.pad(x, (0, padding[0], 0, padding[1]))
    sides = (columns, rows) if iteration.is_transposed else (rows, columns)
    factor = iteration.rate_factor(*sides) / unit
    for member, matrix in zip(members, _iterate(x, iteration)[:, :rows, :columns], strict=True):
        member.copy_(matrix.view(member.shape))
        if factor != 1:
            member.mul_(factor)


def orthogonalize_(directions: Sequence[Tensor], iterations: Sequence[Iteration]) -> None:
    """Replace each by its update, with the factor of `adjust_lr_fn`.

    A GPU takes equal matrices in batches, as it would otherwise wait for the launches. Elsewhere
    each goes alone, since a library may sum in another order in a batch of another size.
    """
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for tensor, iteration in zip(directions, iterations, strict=True):
        for matrix in _matrices_in(tensor, iteration) if tensor.numel() else ():
            alike[matrix.shape, matrix.dtype, matrix.device, iteration].append(matrix)
    for (shape, _, device, iteration), members in alike.items():
        rows, columns = shape[0], math.prod(shape[1:])
        size = 1
        if device.type in products.GPUS:
            size = max(_BATCH_ELEMENTS_ON_A_GPU // (rows * columns), 1)
        for first in range(0, len(members), size):
            _orthogonalize_alike_(members[first : first + size], rows, columns, iteration)
