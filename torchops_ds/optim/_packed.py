"""The step of all groups as one op. See Note [The packed step] in csrc/ops/entries/layout.h."""

import functools
from typing import Any, NamedTuple

import torch

from .. import _C, _library
from .. import _torch_internals as internals
from .._rules import Rule
from .._stores.memory import Store
from ._batch import as_scalar, controls_on
from ._family import Family
from ._op_call import Controls
from ._reports import NOT_STEPPED
from ._values import Group

_gatherer = functools.cache(_C.Gatherer)


class LacksState(Exception):
    """A parameter has a gradient, and not yet all of its state in the right encoding."""


class PackedCall(NamedTuple):
    """The leading arguments of `_packed_step_`."""

    rule: int
    params: list[torch.Tensor]
    grads: list[Any]
    packs: list[torch.Tensor]
    layout: torch.Tensor
    settings: torch.Tensor
    scalars: list[torch.Tensor]


class Packer:
    """Finds an optimizer's packed call. It remembers nothing of the parameters."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._native: dict[tuple[int, torch.device], bool] = {}

    def find(
        self, groups: list[Group], state: Any, store: Store, everyone: bool = False
    ) -> PackedCall | None:
        """None if the list ops must take the step. `everyone` keeps those without a gradient."""
        rule = self._family.common_rule(groups)
        found = rule and _gatherer(rule.number).gather(groups, state, store.buffers(), everyone)
        if found is False:
            raise LacksState
        if not (rule and found and self._is_native(rule, found[0][0].device)):
            return None
        params, grads, packs, layout, settings, scalars = found
        layout = torch.frombuffer(layout, dtype=torch.uint8)
        settings = torch.frombuffer(settings, dtype=torch.uint8)
        return PackedCall(rule.number, params, grads, packs, layout, settings, scalars)

    def _is_native(self, rule: Rule, device: torch.device) -> bool:
        """A vendor's kernel for the rule's op must be the one that runs."""
        if (known := self._native.get((rule.number, device))) is None:
            ops = (rule.op, "grad_norm")
            known = all(_library.has_native_kernel(op, device) for op in ops)
            self._native[rule.number, device] = known
        return known


def grad_norm_of(call: PackedCall, grad_scale: torch.Tensor | None) -> torch.Tensor:
    scale = None if grad_scale is None else as_scalar(grad_scale, call.params[0].device)
    if torch.compiler.is_compiling():  # some gradients may be stand-ins
        return torch.ops.deepspeed._packed_grad_norm.default(
            call.grads, call.layout, grad_scale=scale
        )
    return torch.ops.deepspeed.grad_norm.default(call.grads, grad_scale=scale)


def run(call: PackedCall, controls: Controls, reports: torch.Tensor | None) -> None:
    op, device = torch.ops.deepspeed._packed_step_.default, call.params[0].device
    options = controls_on(device, controls)
    # Apart, so that a refusal leaves the last step's.
    fresh = None if reports is None else torch.full_like(reports, NOT_STEPPED, device=device)
    if torch.compiler.is_compiling():
        op(*call, fresh, **options)
    else:
        torch.autograd.graph.increment_version(call.params + call.packs)
        with internals.below_inplace_or_view():
            op(*call, fresh, **options)
    if reports is not None and fresh is not None:
        reports.copy_(fresh)
