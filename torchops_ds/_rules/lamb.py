"""LAMB, which scales each tensor's update by the ratio of two norms of the whole tensor."""

import torch

from .bucket import Bucket
from .rule import Results, rule_of_kernel
from .step import Half, Step


def squared_norms_of_all_shards(step: Step, buckets: list[Bucket]) -> dict[int, torch.Tensor]:
    """Take the kernel's first pass. One all-reduce then serves all tensors of all groups."""
    sharding = buckets[0].place.sharding
    local = [sums for sums in step.run_kernel(buckets, Half()) if sums is not None]
    assert sharding is not None
    totals = sharding.sum_over_shards(torch.cat(local)).split([len(each) for each in local])
    return {
        member.number: row
        for bucket, own, total in zip(buckets, local, totals, strict=True)
        for member, row in zip(bucket.members, total.to(own.dtype).unbind(), strict=True)
    }


def _update_shards(step: Step, buckets: list[Bucket]) -> Results:
    return step.run_kernel(buckets, Half(squared_norms_of_all_shards(step, buckets)))


LAMB = rule_of_kernel("lamb")._replace(update_shards=_update_shards, reports=True)
