"""Runs a rule's ops on batches, through whichever store has their state."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from .._checks import NARROW_DTYPES
from .._rules import TWINS
from .._stores.memory import HOST, Part, Store
from ..portable.encodings import BLOCK, block_count
from ..portable.rounding import key_moved_on
from . import _encoding
from ._batch import Batch, by_place, controls_on

Controls = dict[str, Any]
"""The op arguments that hold for a whole step: loss scaling and clipping."""

Outcome = tuple[Batch, Any]
"""With a report for each of its parameters, if the rule makes any."""


class OpCall:
    """A store's Task. `sums` are for the second half of a step."""

    def __init__(
        self, store: Store, op: Any, batch: Batch, controls: Controls, *sums: torch.Tensor
    ) -> None:
        self._is_twin = _encoding.is_encoded(batch.group)
        op = TWINS[op] if self._is_twin else op
        self._op, self._batch, self._sums = getattr(torch.ops.deepspeed, op).default, batch, sums
        self.needs_whole_members = batch.rule.measure_op is not None
        self.in_blocks = _encoding.has_codes(batch.group)
        device = HOST if store.offloads else batch.place.device
        self._scalars = [x.to(HOST) for x in batch.scalars] if store.offloads else batch.scalars
        self._options = controls_on(device, controls)
        self._options["maximize"] = bool(batch.group["maximize"])
        if self._is_twin:
            self._options["stochastic_rounding"] = bool(batch.group["stochastic_rounding"])
        for declared in batch.rule.inputs:
            if declared.kind != "scalar":
                value = declared.read(batch.group)
                self._options[declared.name] = (
                    bool(value) if declared.kind == "flag" else float(value)
                )

    def members(self) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        batch, masters = self._batch, iter(self._batch.masters or [])
        for param, grad, *arrays in zip(batch.params, batch.grads, *batch.states, strict=True):
            if batch.masters and param.dtype in NARROW_DTYPES:
                arrays.append(next(masters))
            yield [param, grad], arrays

    def run(self, parts: Sequence[Part] | None = None) -> torch.Tensor | None:
        batch, keys, count = self._batch, self._batch.rounding_keys, len(self._batch.states)
        if parts is None:
            lists = [batch.params, batch.grads, *batch.states, batch.steps]
            return self._call(lists, self._sums, batch.masters, batch.scales, keys, batch.owners)
        rows = [[*part.tensors, *part.arrays[:count]] for part in parts]
        # A count advances with its parameter's last part.
        steps = [batch.steps[p.member] if p.last else batch.steps[p.member].clone() for p in parts]
        return self._call(
            [*map(list, zip(*rows, strict=True)), steps],
            [sums[parts[0].member : parts[-1].member + 1] for sums in self._sums],
            [master for part in parts for master in part.arrays[count:]] or None,
            batch.scales and [scales for part in parts for scales in self._scales_of(part)],
            keys and [key_moved_on(keys[part.member], part.position) for part in parts],
            [batch.owners[part.member] for part in parts],
        )

    def check_controls(self) -> None:
        """Raise what the op would of them, by running it on nothing."""
        self._call([[] for _ in range(3 + len(self._batch.states))], (), None, None, None, [])

    def _scales_of(self, part: Part) -> list[torch.Tensor]:
        count, first = len(self._batch.states), part.position // BLOCK
        own = (self._batch.scales or [])[part.member * count : (part.member + 1) * count]
        return [scales[first : first + block_count(part.tensors[0].numel())] for scales in own]

    def _call(
        self, lists: Any, sums: Any, masters: Any, scales: Any, keys: Any, owners: Any
    ) -> Any:
        arguments = (*lists, *self._scalars, *sums)
        options = {**self._options, "master_params": masters, "rounding_keys": keys}
        if self._is_twin:
            options["scales"] = scales
        if torch.compiler.is_compiling():
            return self._op(*arguments, **options)
        # Bumping versions here spares the lists a second trip between Python and C++, and doing it
        # first finds the tensors in the cache, which the step then flushes.
        written = [lists[0], *lists[2:], masters or [], scales or []]
        for tensors in written if lists[0] is owners else [*written, owners]:
            torch.autograd.graph.increment_version(tensors)
        with internals.below_inplace_or_view():
            return self._op(*arguments, **options)


def _sums_over_ranks(batch: Batch) -> bool:
    return batch.rule.measure_op is not None and batch.place.sharding is not None


def update(store: Store, batches: list[Batch], controls: Controls) -> list[Outcome]:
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
