"""The step of all groups as one op. See Note [The packed step] in csrc/ops/entries/layout.h."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, _shards
from .._declarations import Input, Kernel
from .._library import NATIVE
from .._rules import options
from .._rules.bucket import Controls, scalars_on
from .._shards import Sharding
from .._state import precision, seeds
from .._state.entries import STEP
from .._state.specs import StateSpec, format_of
from .._tensors import PLAIN_TYPES
from .._torch.dispatcher import below_inplace_or_view
from .._values import Group
from . import upkeep
from .context import Context, Share
from .reports import NOT_STEPPED

_FORMAT_OPTIONS = (*precision.OPTIONS, "rounding_seed")
_IMMUTABLE = (type(None), bool, int, str, torch.dtype)
_SPANS_RANKS = "the rule's sums span the shards of a DTensor"
_NOT_NATIVE = "the kernel of the rule's op is not our native one"


class PackedCall(NamedTuple):
    """The leading arguments of `_packed_step_`, and which parameters they are for."""

    kernel: str
    params: list[Tensor]
    grads: list[Tensor]
    packs: list[Tensor]
    layout: Tensor
    settings: Tensor
    hyperparameters: list[Tensor]
    some: Sequence[Share] | None
    dtensors: list[Tensor]
    """The parameters that `params` has shards of."""
    places: list[tuple[Sharding | None, list[Tensor]]]
    """The gradients by how they are sharded."""

    def run(self, controls: Controls, reports: Tensor | None) -> bool:
        """False if the op refuses, which changes nothing."""
        device = self.params[0].device
        # Apart from the old reports, so that a refusal leaves those.
        new = None if reports is None else torch.full_like(reports, NOT_STEPPED, device=device)
        torch.autograd.graph.increment_version(self.params + self.packs + self.dtensors)
        has_run = _is_accepted(*self[:7], new, **scalars_on(device, controls))
        if has_run and reports is not None and new is not None:
            reports.copy_(new)
        return has_run

    def passes_checks(self) -> bool:
        """Those that need no gradients."""
        return _is_accepted(self.kernel, self.params, None, *self[3:7])


def _is_accepted(*arguments: object, **controls: object) -> bool:
    try:
        with below_inplace_or_view():
            torch.ops.deepspeed._packed_step_.default(*arguments, **controls)
    except ValueError:
        return False
    return True


class Packer:
    """Finds an optimizer's packed call. The walk over the parameters is in gather.cpp."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._options = (*_FORMAT_OPTIONS, *context.rules.format_options)
        self._gatherers: dict[str, _C.Gatherer] = {}
        self._shardings: list[Sharding | None] = [None]
        self._has_own_inputs = any(type(each) is not Input for each in context.rules.inputs)

    def find(
        self, some: Sequence[Share] | None = None, with_grads: bool = True
    ) -> PackedCall | str:
        """The call for all parameters with gradients or for `some`, or else why there is none.

        It makes the state that is missing.
        """
        context = self._context
        groups = context.groups if some is None else [context.groups[n] for n, _, _ in some]
        if isinstance(kernel := self._one_kernel(groups), str):
            return kernel
        if kernel.name not in self._gatherers:
            self._gatherers[kernel.name] = _C.Gatherer(kernel.name, self._options)
        for is_last_try in (False, True):
            if some is None:  # else the time would depend on the other parameters
                upkeep.compact(context)
            dicts = context.groups, context.state, context.store.packs()
            asks = self._describe, self._inputs_of if self._has_own_inputs else None
            found = self._gatherers[kernel.name].gather(*dicts, *asks, some, with_grads)
            if found is not None or is_last_try:
                break
            upkeep.create_state(context, context.with_gradients() if some is None else some)
        if not isinstance(found, tuple):
            return found or "a state has an unusual dtype"
        params, grads, packs, *tables, scalars, dtensors, shardings = found
        if not self._is_native(kernel, params[0].device):
            return _NOT_NATIVE
        layout, settings = (torch.frombuffer(table, dtype=torch.uint8) for table in tables)
        places: Any = self._by_sharding(grads, shardings) if dtensors else [(None, grads)]
        leading = kernel.name, params, grads, packs, layout, settings, scalars
        return PackedCall(*leading, some, dtensors, places)

    def foresee(self, params: Sequence[Tensor]) -> str:
        """Why there will be no call for these parameters, as far as that shows without state."""
        if isinstance(kernel := self._one_kernel(self._context.groups), str):
            return kernel
        if any(type(_shards.local(param)) not in PLAIN_TYPES for param in params):
            return "a parameter is of a subclass"
        if kernel.two_passes and any(map(_shards.is_sharded, params)):
            return _SPANS_RANKS
        if len(devices := {param.device for param in params}) > 1:
            return "parameters are on several devices"
        return "" if all(self._is_native(kernel, device) for device in devices) else _NOT_NATIVE

    def _one_kernel(self, groups: Sequence[Group]) -> Kernel | str:
        rules = self._context.rules
        store, firsts = self._context.store, (x for each in groups for x in each["params"][:1])
        if store.on_host and not all(map(store.lies_beside, firsts)):
            return "the state is not beside the parameters"
        if (kernel := rules.kernel_for(groups[0])) is None:
            return "no one kernel serves every parameter"
        if len(rules.rules) > 1 and any(
            rules.kernel_for(each) is not kernel for each in groups[1:]
        ):
            return "the groups have different rules"
        return kernel

    def _describe(self, group: Group, index: int, first: int) -> tuple[_C.StoredAs, int, int] | str:
        """gather.cpp keeps the answer for as long as the group has the same objects."""
        if not all(type(group.get(name)) in _IMMUTABLE for name in self._options):
            return "a group's precision options are of unusual types"
        context, param = self._context, group["params"][index]
        precision.check_group(context.name, group)
        seeds.check(context.name, seed := group["rounding_seed"])
        rule, sharding = context.rules.rule_for(group, param), self._sharding_of(param)
        if sharding and rule.kernel.two_passes:
            return _SPANS_RANKS
        chosen = tuple((name, group.get(name, 0)) for name in precision.OPTIONS)
        shape = param.shape if rule.kernel.factored else torch.Size()
        if (stored := _stored_as(rule.states, chosen, param.dtype, shape)) is None:
            return "the native kernels do not know a group's precision options"
        return stored, seeds.rounding_key(seed, index, first + index, param), sharding

    def _inputs_of(self, group: Group) -> list[Any]:
        rules = self._context.rules
        options.check_hyperparameters(self._context.name, rules, group)
        return [each.read(group) for each in rules.rule_of_group(group).inputs]

    def _sharding_of(self, param: Tensor) -> int:
        """Its place in `_shardings`, which is 0 for a plain tensor."""
        if not _shards.is_sharded(param):
            return 0
        own = Sharding(param)
        for number, known in enumerate(self._shardings):
            if known and known.matches(own):
                return number
        self._shardings.append(own)
        return len(self._shardings) - 1

    def _by_sharding(
        self, grads: list[Tensor], shardings: list[int]
    ) -> list[tuple[Sharding | None, list[Tensor]]]:
        """In the order of the buckets, as another rank may take that route."""
        return [
            (
                self._shardings[number],
                [x for x, n in zip(grads, shardings, strict=False) if n == number],
            )
            for number in dict.fromkeys(shardings)
        ]

    def _is_native(self, kernel: Kernel, device: torch.device) -> bool:
        """A vendor's kernel for any op that would take this step must be the one that runs."""
        kinds, ops = self._context.kinds, ("fused_step_", "grad_norm", kernel.op)
        return all([kinds.of(op, device.type) == NATIVE for op in ops if op])


@functools.lru_cache(maxsize=256)
def _stored_as(
    specs: tuple[StateSpec, ...],
    chosen: tuple[tuple[str, object], ...],
    dtype: torch.dtype,
    shape: torch.Size,
) -> _C.StoredAs | None:
    if not (format := format_of(specs, dict(chosen), dtype)).is_native:
        return None
    arrays = [
        (x.key, torch.empty(0, dtype=x.dtype, device="cpu"), x.block, x.shape and x.shape(shape))
        for x in (STEP, *format.arrays)
    ]
    states = [codec.name for codec in format.states if not codec.is_statistic]
    return _C.StoredAs(
        [format.low_bits.name if format.low_bits else "floats", *states],
        bool(format.stochastic),
        arrays,
        format.outdated_keys,
    )
