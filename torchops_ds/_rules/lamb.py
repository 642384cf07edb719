"""LAMB, which scales each tensor's update by the ratio of two norms of the whole tensor."""

import torch

from .batch import Batch
from .kernels import Step, op_stage, rule_of_kernel
from .rule import Kind, Stage


def sum_over_shards(step: Step, batches: list[Batch]) -> None:
    """One all-reduce serves all tensors of all groups."""
    sharding, local = batches[0].place.sharding, [batch.passed for batch in batches]
    assert sharding is not None
    totals = sharding.sum_over_shards(torch.cat(local)).split([len(each) for each in local])
    for batch, total in zip(batches, totals, strict=True):
        batch.passed = total.to(batch.passed.dtype)


_ONE_OP = rule_of_kernel("lamb")
LAMB = _ONE_OP._replace(
    stages=(
        op_stage(Kind.REDUCE, _ONE_OP.kernel.measure_op),  # the moments, and the squared norms
        Stage(Kind.REDUCE, sum_over_shards),
        op_stage(Kind.ELEMENTWISE, _ONE_OP.kernel.finish_op),  # the weights, and the trust ratios
    ),
    reports=True,
)
