"""Runs a plan: in eager mode, under a compiler, and inside backward."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .. import _shards
from .._interrupts import deferred_interrupt
from .._rules import options
from .._rules.batch import Controls, as_scalar, scalars_on
from .._rules.kernels import WHOLE_OP, Step
from .._state.counts import Since
from .._stores.threads import host_threads
from .._tensors import HOST
from .._torch.dispatcher import below_inplace_or_view
from . import batches, clipping, reports
from .context import Context
from .packed import PackedCall
from .plan import Phase, Plan, Route

Norm = float | torch.Tensor | None


def take_step(context: Context, plan: Plan, scaling: Controls, grad_norm: Norm) -> None:
    """`scaling` is what a GradScaler has given, and `grad_norm` what the user has."""
    controls = find_controls(context, plan, scaling, grad_norm)
    execute(context, plan, controls, context.reports.of_params)
    context.reports.note_controls(controls)
    if not torch.compiler.is_compiling():
        context.end_step(was_packed=plan.route is Route.PACKED)


def execute(
    context: Context, plan: Plan, controls: Controls, of_params: torch.Tensor | None
) -> None:
    """`of_params` gets the rule's reports. Parameters outside the plan cost no time."""
    if plan.route is Route.PACKED:
        _run_packed(context, plan, controls, of_params)
    elif plan.route is Route.OPAQUE:
        _call_opaque_op(plan, controls, of_params)
    elif plan.batches and torch.compiler.is_compiling():
        _run_batches(context, plan, controls, of_params)
    elif plan.batches:
        context.counts.since = Since.OPS
        is_the_hosts = _shards.are_on_the_host(plan.batches[0].whole_params[0])
        # Between two ops, Ctrl-C would leave the step half done.
        with deferred_interrupt(), host_threads() if is_the_hosts else contextlib.nullcontext():
            _run_batches(context, plan, controls, of_params)


def check(context: Context, plan: Plan) -> None:
    """Raise what executing a plan would, but for what that would say of the gradients."""
    if (call := plan.packed) is None:
        batches.check(context, plan.batches, {})
        return
    with _naming_the_group(context, {}, with_grads=False), below_inplace_or_view():
        torch.ops.deepspeed._check_packed_step.default(*call[:2], *call[3:])


def find_controls(context: Context, plan: Plan, scaling: Controls, grad_norm: Norm) -> Controls:
    """Adds the arguments for clipping, and takes the gradients' norm if they need it."""
    if plan.packed is None and not plan.batches and context.norm_group is None:
        return {}  # with a norm group, the other ranks would wait for this one's norm
    limit = options.max_grad_norm(context.groups[0])
    if grad_norm is not None:
        norm = clipping.given_norm(context.name, grad_norm, limit)
    elif limit > 0:
        if plan.packed is None:
            norm = clipping.global_grad_norm(plan.batches, scaling.get("grad_scale"))
        else:
            norm = _packed_grad_norm(plan.packed, scaling.get("grad_scale"))
        if context.norm_group is not None:
            norm = context.norm_group.combine(norm)
    else:
        return scaling
    return {**scaling, "grad_norm": norm, "max_grad_norm": float(limit)}


def _run_batches(
    context: Context, plan: Plan, controls: Controls, of_params: torch.Tensor | None
) -> None:
    store = context.store
    with store.stepping():
        if store.offloads:  # the host waits here, once for all batches
            controls = scalars_on(HOST, controls)
            for batch in plan.batches:
                batch.inputs = scalars_on(HOST, batch.inputs)
        # An op checks its own batch, but only when earlier ones have moved, and never sees the
        # state of a store that takes it in parts.
        op_comes_first = plan.phases[0].stages is WHOLE_OP and not store.on_host
        is_checked = op_comes_first and plan.batches[0].is_native()
        batches.check(context, plan.batches, controls, first=1 if is_checked else 0)
        if store.on_host and context.adopt_state(
            p for each in plan.batches for p in each.whole_params
        ):
            batches.attach_state(context, plan.batches)
        run_phases(Step(store, controls), plan.phases)
    reports.write(of_params, plan.batches)


def run_phases(step: Step, phases: Sequence[Phase]) -> None:
    for phase in phases:
        rounds = phase.batches[0].rule.rounds if len(phase.stages) > 1 else None
        if rounds is None:
            for stage in phase.stages:
                stage.run(step, phase.batches)
            continue
        with step.marking_on_failure(phase.batches):
            for some in rounds(phase.batches):
                for stage in phase.stages:
                    stage.run(step, some)


def _packed_grad_norm(call: PackedCall, grad_scale: torch.Tensor | None) -> torch.Tensor:
    ops = torch.ops.deepspeed
    scale = None if grad_scale is None else as_scalar(grad_scale, call.params[0].device)
    if torch.compiler.is_compiling():  # some gradients may be stand-ins
        return ops._packed_grad_norm.default(call.grads, call.layout, grad_scale=scale)
    return ops.grad_norm.default(call.grads, grad_scale=scale)


def _run_packed(context: Context, plan: Plan, controls: Controls, old: torch.Tensor | None) -> None:
    call, op = plan.packed, torch.ops.deepspeed._packed_step_.default
    assert call is not None
    device = call.params[0].device
    # Apart from the old reports, so that a refusal leaves those.
    new = None if old is None else torch.full_like(old, reports.NOT_STEPPED, device=device)
    if torch.compiler.is_compiling():
        op(*call, new, **scalars_on(device, controls))
    else:
        torch.autograd.graph.increment_version(call.params + call.packs)
        with _naming_the_group(context, controls), below_inplace_or_view():
            op(*call, new, **scalars_on(device, controls))
    if old is not None and new is not None:
        old.copy_(new)


@contextlib.contextmanager
def _naming_the_group(context: Context, controls: Controls, with_grads: bool = True) -> Any:
    """A packed op counts parameters across groups. If it refuses, the batches' checks say why."""
    try:
        yield
    except ValueError as refusal:
        chosen = context.with_gradients() if with_grads else context.trained()
        try:
            context.check_groups()
            found = batches.collect(
                context, chosen, options.first_numbers(context.groups), with_grads
            )
            batches.attach_state(context, found)
            batches.check(context, found, controls)
        except ValueError as error:
            raise error from None
        raise ValueError(f"{context.name}: {str(refusal).partition(': ')[2]}") from None


def _call_opaque_op(plan: Plan, controls: Controls, of_params: torch.Tensor | None) -> None:
    """See opaque.py."""
    torch.ops.deepspeed._opaque_step_.default(
        plan.token,
        [n for b in plan.batches for n in (b.group_number, len(b.indices), *b.indices)],
        [param for batch in plan.batches for param in batch.params],
        [grad for batch in plan.batches for grad in batch.grads],
        [x for batch in plan.batches for x in batch.inputs.values() if isinstance(x, torch.Tensor)],
        of_params,
        fuses=torch.compiler.is_compiling(),
        **controls,
    )
