"""One op on one batch, as a store runs it: whole, or part by part."""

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
from ._batch import Batch, controls_on

Controls = dict[str, Any]
"""The op arguments that hold for a whole step: loss scaling and clipping."""


_AS_OPS_TAKE: dict[str, Any] = {"flag": bool, "number": float, "verbatim": lambda value: value}


class OpCall:
    """A store's Task. `sums` are for the second half of a step."""

    def __init__(
        self, store: Store, op: Any, batch: Batch, controls: Controls, *sums: torch.Tensor
    ) -> None:
        self._is_twin = batch.needs_twin
        op = TWINS[op] if self._is_twin else op
        self._op, self._batch, self._sums = getattr(torch.ops.deepspeed, op).default, batch, sums
        self.needs_whole_members = batch.rule.measure_op is not None
        self.in_blocks = _encoding.has_codes(batch.group)
        device = HOST if store.offloads else batch.place.device
        self._scalars = [x.to(HOST) for x in batch.scalars] if store.offloads else batch.scalars
        self._options = controls_on(device, controls)
        self._options["maximize"] = bool(batch.group["maximize"])
        if self._is_twin:
            self._options["stochastic_rounding"] = _encoding.is_stochastic(batch.group)
        for declared in batch.rule.inputs:
            if declared.kind != "scalar":
                self._options[declared.name] = _AS_OPS_TAKE[declared.kind](
                    declared.read(batch.group)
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
