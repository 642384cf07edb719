"""NorMuon (Li et al., arXiv 2510.05491), which evens out the updates of a matrix's neurons.

Each row of the orthogonalized update is divided by the root of a running mean of its squares. The
matrix is then scaled back to the norm that it had, so a learning rate means what it does in Muon.
"""

import math

import torch

from ... import _shards
from ..._checks import is_number, refuse
from ..._state.specs import StateSpec
from ...portable.scalars import Scalars
from ..bucket import Bucket
from ..step import Step
from .iteration import Iteration

_EPS = 1e-10

VARIANCES = {
    "flattened": StateSpec("row_variance", shape=lambda s: (*s[:1], *[1] * (len(s) - 1))),
    "stacked": StateSpec("stacked_row_variance", shape=lambda s: (*s[:-1], 1)),
    "transposed": StateSpec("column_variance", shape=lambda s: (1, *s[1:])),
    "stacked_transposed": StateSpec(
        "stacked_column_variance", shape=lambda s: (*s[:-2], 1, *s[-1:])
    ),
}
"""For each value of `matrices`, the state that has a number for each neuron."""


def check_beta(owner: str, beta: float | None) -> None:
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


def _factors(variance: torch.Tensor, sums: torch.Tensor, iteration: Iteration) -> torch.Tensor:
    """What each row is multiplied by. Each band and each expert keeps its own norm."""
    dim, factors = iteration.row_dim, (variance.sqrt() + _EPS).reciprocal_()
    sizes = iteration.row_splits or [sums.size(dim)]
    for band, old in zip(factors.split(sizes, dim), sums.split(sizes, dim), strict=True):
        new = (old * band * band).sum(dim, keepdim=True).clamp_(min=torch.finfo(old.dtype).tiny)
        band.mul_((old.sum(dim, keepdim=True) / new).sqrt_())
    return factors


def normalize_neurons_(step: Step, buckets: list[Bucket], updates: dict[int, torch.Tensor]) -> None:
    """Every rank advances the whole variances. One all-reduce serves all tensors."""
    measured = []
    for bucket in buckets:
        iteration = Iteration.read("muon", bucket.inputs)
        for member in bucket.members:
            update, param = updates[member.number], member.param
            variance = member.state[member.format.list_names.index("statistics")]
            dims, sums = _column_dims(iteration, update.dim()), update.new_zeros(variance.shape)
            place = _shards.place_of_shard(param, dims, update.device)
            sums[place] = _square_sums(update, dims)
            columns = max(math.prod(param.size(dim) for dim in dims), 1)
            measured.append((bucket, iteration, update, variance, place, columns, sums))
    if (sharding := buckets[0].place.sharding) is not None:
        sharding.sum_each_over_shards_([sums for *_, sums in measured])
    for bucket, iteration, update, variance, place, columns, sums in measured:
        scalars = Scalars(step.controls, update.device, update.dtype)
        old, beta = variance.to(update), bucket.inputs["normuon_beta"]
        new = scalars.unless_skipped(beta * old + (1 - beta) / columns * sums, old)
        update.mul_(_factors(new, sums, iteration)[place])
        variance.copy_(new)
