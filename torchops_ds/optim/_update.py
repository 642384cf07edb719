"""Runs a rule's ops on batches, through whichever store has their state."""

from typing import Any

import torch

from .._stores.memory import Store
from . import _muon_passes
from ._batch import Batch, by_place
from ._op_call import Controls, OpCall

Outcome = tuple[Batch, Any]
"""With a report for each of its parameters, if the rule makes any."""


def _sums_over_ranks(batch: Batch) -> bool:
    return batch.rule.measure_op is not None and batch.place.sharding is not None


def update(store: Store, batches: list[Batch], controls: Controls) -> list[Outcome]:
    if apart := [batch for batch in batches if _muon_passes.go_apart(store, batch)]:
        _muon_passes.run(store, apart, controls)
        batches = [batch for batch in batches if not _muon_passes.go_apart(store, batch)]
    sharded = [b for b in batches if _sums_over_ranks(b)]
    done = [b for b in batches if not _sums_over_ranks(b)]
    results = store.run([OpCall(store, batch.rule.op, batch, controls) for batch in done])
    for place, members in by_place([batch.place for batch in sharded], sharded):
        assert place.sharding is not None
        # One sum over the ranks for all tensors of all groups.
        local = store.run([OpCall(store, b.rule.measure_op, b, controls) for b in members])
        sums = place.sharding.sum_over_shards(torch.cat(local)).split([len(x) for x in local])
        halves = zip(members, sums, local, strict=True)
        done += members
        results += store.run(
            [
                OpCall(store, batch.rule.finish_op, batch, controls, part.to(mine.dtype))
                for batch, part, mine in halves
            ]
        )
    return list(zip(done, results, strict=True))
