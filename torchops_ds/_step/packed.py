"""The step of all groups as one op. See Note [The packed step] in csrc/ops/entries/layout.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._declarations import Kernel
from .._library import NATIVE
from .._rules.bucket import Controls, scalars_on
from .._state import precision, seeds
from .._state.specs import StateSpec, format_of
from .._tensors import PLAIN_TYPES
from .._torch.dispatcher import below_inplace_or_view
from .._values import Group
from . import upkeep
from .context import Context, Share
from .reports import NOT_STEPPED

_FORMAT_OPTIONS = (*precision.OPTIONS, "rounding_seed")
_IMMUTABLE = (type(None), bool, int, str, torch.dtype)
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

    def run(self, controls: Controls, reports: Tensor | None) -> bool:
        """False if the op refuses, which changes nothing."""
        device = self.params[0].device
        # Apart from the old reports, so that a refusal leaves those.
        new = None if reports is None else torch.full_like(reports, NOT_STEPPED, device=device)
        torch.autograd.graph.increment_version(self.params + self.packs)
        has_run = _is_accepted(*self[:-1], new, **scalars_on(device, controls))
        if has_run and reports is not None and new is not None:
            reports.copy_(new)
        return has_run

    def passes_checks(self) -> bool:
        """Those that need no gradients."""
        return _is_accepted(self.kernel, self.params, None, *self[3:-1])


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
            found = self._gatherers[kernel.name].gather(*dicts, self._describe, some, with_grads)
            if found is not None or is_last_try:
                break
            upkeep.create_state(context, context.with_gradients() if some is None else some)
        if not isinstance(found, tuple):
            return found or "a state has an unusual dtype"
        params, grads, packs, *tables, scalars = found
        if not self._is_native(kernel, params[0].device):
            return _NOT_NATIVE
        layout, settings = (torch.frombuffer(table, dtype=torch.uint8) for table in tables)
        return PackedCall(kernel.name, params, grads, packs, layout, settings, scalars, some)

    def foresee(self, params: Sequence[Tensor]) -> str:
        """Why there will be no call for these parameters, as far as that shows without state."""
        if isinstance(kernel := self._one_kernel(self._context.groups), str):
            return kernel
        if any(type(param) not in PLAIN_TYPES for param in params):
            return "a parameter is a DTensor, or of another subclass"
        if len(devices := {param.device for param in params}) > 1:
            return "parameters are on several devices"
        return "" if all(self._is_native(kernel, device) for device in devices) else _NOT_NATIVE

    def _one_kernel(self, groups: Sequence[Group]) -> Kernel | str:
        rules = self._context.rules
        if self._context.store.on_host:
            return "the state is on the host"
        if (kernel := rules.kernel_for(groups[0])) is None:
            return "no one kernel serves every parameter"
        if len(rules.rules) > 1 and any(
            rules.kernel_for(each) is not kernel for each in groups[1:]
        ):
            return "the groups have different rules"
        return kernel

    def _describe(self, group: Group, index: int, first: int) -> tuple[_C.StoredAs, int] | None:
        """gather.cpp keeps the answer for as long as the group has the same objects."""
        if not all(type(group.get(name)) in _IMMUTABLE for name in self._options):
            return None
        context, param = self._context, group["params"][index]
        precision.check_group(context.name, group)
        seeds.check(context.name, seed := group["rounding_seed"])
        options = tuple((name, group.get(name, 0)) for name in precision.OPTIONS)
        stored = _stored_as(context.rules.rule_for(group, param).states, options, param.dtype)
        key = seeds.rounding_key(seed, index, first + index, param)
        return None if stored is None else (stored, key)

    def _is_native(self, kernel: Kernel, device: torch.device) -> bool:
        """A vendor's kernel for any op that would take this step must be the one that runs."""
        kinds, ops = self._context.kinds, ("fused_step_", "grad_norm", kernel.op)
        return all([kinds.of(op, device.type) == NATIVE for op in ops if op])


@functools.lru_cache(maxsize=256)
def _stored_as(
    specs: tuple[StateSpec, ...], options: tuple[tuple[str, object], ...], dtype: torch.dtype
) -> _C.StoredAs | None:
    if not (format := format_of(specs, dict(options), dtype)).is_native:
        return None
    arrays = [("step", torch.float32, 0), *((x.key, x.dtype, x.block) for x in format.arrays)]
    return _C.StoredAs(
        [format.low_bits.name if format.low_bits else "floats", *(x.name for x in format.states)],
        bool(format.stochastic),
        [(key, torch.empty(0, dtype=dtype, device="cpu"), block) for key, dtype, block in arrays],
        format.outdated_keys,
    )
