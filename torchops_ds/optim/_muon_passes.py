"""Muon where its op cannot go: for state on the host, and for shards.

Both passes take each element alone, so any store can run them. Between them, the products are made
where the parameters are.
"""

import itertools
from collections.abc import Sequence

from .._muon import unfinished
from .._muon.exchange import orthogonalize_shards_
from .._muon.iteration import Iteration
from .._muon.op import FIRST_PASS, LAST_PASS, RULE
from .._muon.orthogonal import orthogonalize_
from .._muon.rounds import only_skipping, rounds, uncounted, workspace_for
from .._stores.memory import Store
from ._batch import Batch, by_place
from ._op_call import Controls, OpCall


def go_apart(store: Store, batch: Batch) -> bool:
    return batch.rule.op == RULE.op and (store.on_host or batch.place.sharding is not None)


def run(store: Store, batches: Sequence[Batch], controls: Controls) -> None:
    # A store on the host knows by itself whether a step has begun.
    counts = [] if store.on_host else [count for batch in batches for count in batch.steps]
    for place, here in by_place([batch.place for batch in batches], batches):
        members = [(batch, i) for batch in here for i in range(len(batch.owners))]
        ranks = 1 if place.sharding is None else place.sharding.ranks()
        for chosen in rounds([batch.owners[i] for batch, i in members], ranks):
            shares = itertools.groupby((members[index] for index in chosen), lambda each: each[0])
            parts = [(batch, [i for _, i in share]) for batch, share in shares]
            with unfinished.marking_on_failure(counts):
                _run_round(store, parts, controls)


def _run_round(store: Store, shares: list[tuple[Batch, list[int]]], controls: Controls) -> None:
    firsts, lasts, iterations = [], [], []
    for batch, positions in shares:
        firsts.append(first := batch.part(FIRST_PASS, positions))
        lasts.append(last := batch.part(LAST_PASS, positions))
        first.params = last.grads = [workspace_for(param) for param in last.params]
        first.steps, first.masters = uncounted(first.steps), None
        lr, _, weight_decay = batch.scalars
        last.scalars, last.states, last.scales = [lr, weight_decay], [], None
        last.group = {**batch.group, "maximize": False}
        iterations += [Iteration.read(RULE.op, batch.group)] * len(positions)

    store.run([OpCall(store, FIRST_PASS.op, batch, controls) for batch in firsts])
    directions = [direction for batch in firsts for direction in batch.params]
    if firsts[0].place.sharding is None:
        orthogonalize_(directions, iterations)
    else:
        orthogonalize_shards_([p for batch in lasts for p in batch.owners], directions, iterations)
    store.run([OpCall(store, LAST_PASS.op, batch, only_skipping(controls)) for batch in lasts])
