"""NorMuon (Li et al., arXiv 2510.05491), which evens out the updates of a matrix's neurons.

Each row of the orthogonalized update is divided by the root of a running mean of its squares. The
matrix is then scaled back to the norm that it had, so a learning rate means what it does in Muon.
"""

import math
from typing import Any

import torch

from ... import _shards
from ..._checks import is_number, refuse
from ..._state.buffers import Buffer
from ...portable.operands import Settings
from ..batch import Batch
from ..kernels import Step
from .iteration import Iteration

_EPS = 1e-10

VARIANCES = {
    "flattened": Buffer("row_variance", shape=lambda s: (*s[:1], *[1] * (len(s) - 1))),
    "stacked": Buffer("stacked_row_variance", shape=lambda s: (*s[:-1], 1)),
    "transposed": Buffer("column_variance", shape=lambda s: (1, *s[1:])),
    "stacked_transposed": Buffer("stacked_column_variance", shape=lambda s: (*s[:-2], 1, *s[-1:])),
}
"""For each value of `matrices`, the buffer that has a number for each neuron."""


def check_beta(owner: str, beta: Any) -> None:
    if beta is not None and not (is_number(beta) and 0 <= beta < 1):
        refuse(owner, "normuon_beta", "None, or a number from 0 to below 1", repr(beta))


def _column_dims(iteration: Iteration, dims: int) -> list[int]:
    if iteration.is_stacked:
        return [dims - 1 - iteration.is_transposed]
    return [dim for dim in range(dims) if dim != iteration.row_dim]


def _square_sums(update: torch.Tensor, dims: list[int]) -> torch.Tensor:
    if dims == [update.dim() - 2]:  # torch's norm is slow down the columns
        return update.square().sum(dims, keepdim=True)
    return torch.linalg.vector_norm(update, dim=dims, keepdim=True).square_()


def _place_of_shard(param: torch.Tensor, column_dims: list[int], device: torch.device) -> Any:
    """The index of this rank's neurons among all."""
    if not _shards.is_sharded(param):
        return ...
    indices = [each.to(device) for each in _shards.indices_of_shard(param)]
    summed = indices[0].new_zeros([1] * param.dim())
    return tuple(summed if dim in column_dims else each for dim, each in enumerate(indices))


def _factors(variance: torch.Tensor, sums: torch.Tensor, iteration: Iteration) -> torch.Tensor:
    """What each row is multiplied by. Each band and each expert keeps its own norm."""
    dim, factors = iteration.row_dim, (variance.sqrt() + _EPS).reciprocal_()
    sizes = iteration.row_splits or [sums.size(dim)]
    for band, old in zip(factors.split(sizes, dim), sums.split(sizes, dim), strict=True):
        new = (old * band * band).sum(dim, keepdim=True).clamp_(min=torch.finfo(old.dtype).tiny)
        band.mul_((old.sum(dim, keepdim=True) / new).sqrt_())
    return factors


def normalize_neurons(step: Step, batches: list[Batch]) -> None:
    """Every rank advances the whole variances. One all-reduce serves all tensors."""
    members = []
    for batch in batches:
        iteration = Iteration.read("muon", batch.inputs)
        variances = batch.arrays[batch.rule.buffers[-1].name]
        for param, update, variance in zip(
            batch.whole_params, batch.passed, variances, strict=True
        ):
            dims = _column_dims(iteration, update.dim())
            place, sums = (
                _place_of_shard(param, dims, update.device),
                update.new_zeros(variance.shape),
            )
            sums[place] = _square_sums(update, dims)
            columns = max(math.prod(param.size(dim) for dim in dims), 1)
            members.append((batch, iteration, update, variance, place, columns, sums))
    if (sharding := batches[0].place.sharding) is not None:
        sharding.sum_each_over_shards_([sums for *_, sums in members])
    for batch, iteration, update, variance, place, columns, sums in members:
        settings = Settings(step.controls, update.device, update.dtype)
        old, beta = variance.to(update), batch.inputs["normuon_beta"]
        new = settings.unless_skipped(beta * old + (1 - beta) / columns * sums, old)
        update.mul_(_factors(new, sums, iteration)[place])
        variance.copy_(new)
