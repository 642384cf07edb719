"""Runs a plan: in eager mode, under a compiler, and inside backward."""

from collections.abc import Sequence

import torch

from .._rules import options, unfinished
from .._rules.batch import Controls, as_scalar, scalars_on
from .._rules.kernels import Step
from .._tensors import HOST
from .._torch.dispatcher import below_inplace_or_view
from . import batches, clipping, reports
from .context import Context
from .packed import PackedCall
from .plan import Plan, Route, Task

Norm = float | torch.Tensor | None


def take_step(context: Context, plan: Plan, scaling: Controls, grad_norm: Norm) -> None:
    """`scaling` is what a GradScaler has given, and `grad_norm` what the user has."""
    controls = find_controls(context, plan, scaling, grad_norm)
    if plan.route is Route.PACKED:
        _run_packed(context, plan, controls)
    elif plan.route is Route.OPAQUE:
        _call_opaque_op(plan, controls, context.reports.of_params)
    elif plan.batches:
        run_batches(context, plan, controls)
        reports.write(context.reports.of_params, plan.batches)
    context.reports.note_controls(controls)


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


def run_batches(context: Context, plan: Plan, controls: Controls) -> None:
    """Its time does not depend on the parameters outside the plan."""
    store = context.store
    with store.stepping():
        if store.offloads:  # the host waits here, once for all batches
            controls = scalars_on(HOST, controls)
            for batch in plan.batches:
                batch.inputs = scalars_on(HOST, batch.inputs)
        # An op checks its own batch, but only when earlier ones have moved, and never sees the
        # state of a store that takes it in parts.
        op_comes_first = len(plan.tasks[0].stages) == 1 and not store.on_host
        is_checked = op_comes_first and plan.batches[0].is_native()
        batches.check(context, plan.batches, controls, first=1 if is_checked else 0)
        if store.on_host and context.adopt_state(p for each in plan.batches for p in each.owners):
            batches.attach_state(context, plan.batches)
        run_tasks(Step(store, controls), plan.tasks)


def run_tasks(step: Step, tasks: Sequence[Task]) -> None:
    for task in tasks:
        rounds = task.batches[0].rule.rounds if len(task.stages) > 1 else None
        if rounds is None:
            for stage in task.stages:
                stage.run(step, task.batches)
            continue
        # A store on the host knows by itself whether a step has begun.
        counts = [] if step.store.on_host else [n for batch in task.batches for n in batch.steps]
        with unfinished.marking_on_failure(counts):
            for some in rounds(task.batches):
                for stage in task.stages:
                    stage.run(step, some)


def _packed_grad_norm(call: PackedCall, grad_scale: torch.Tensor | None) -> torch.Tensor:
    ops = torch.ops.deepspeed
    scale = None if grad_scale is None else as_scalar(grad_scale, call.params[0].device)
    if torch.compiler.is_compiling():  # some gradients may be stand-ins
        return ops._packed_grad_norm.default(call.grads, call.layout, grad_scale=scale)
    return ops.grad_norm.default(call.grads, grad_scale=scale)


def _run_packed(context: Context, plan: Plan, controls: Controls) -> None:
    call, op, old = (
        plan.packed,
        torch.ops.deepspeed._packed_step_.default,
        context.reports.of_params,
    )
    assert call is not None
    device = call.params[0].device
    # Apart from the old ones, so that a refusal leaves the last step's reports.
    new = None if old is None else torch.full_like(old, reports.NOT_STEPPED, device=device)
    if torch.compiler.is_compiling():
        op(*call, new, **scalars_on(device, controls))
    else:
        torch.autograd.graph.increment_version(call.params + call.packs)
        try:
            with below_inplace_or_view():
                op(*call, new, **scalars_on(device, controls))
        except ValueError:
            _raise_with_the_groups_name(context, controls)
            raise
    if old is not None and new is not None:
        old.copy_(new)


def _raise_with_the_groups_name(context: Context, controls: Controls) -> None:
    """The packed op has refused and changed nothing, but it counts parameters across groups."""
    try:
        context.check_groups()
        firsts = options.first_numbers(context.groups)
        found = batches.collect(context, context.with_gradients(), firsts)
        batches.attach_state(context, found)
        batches.check(context, found, controls)
    except ValueError as error:
        raise error from None


def _call_opaque_op(plan: Plan, controls: Controls, of_params: torch.Tensor | None) -> None:
    """See opaque.py."""
    torch.ops.deepspeed._opaque_step_.default(
        plan.token,
        [n for b in plan.batches for n in (b.group_number, len(b.indices), *b.indices)],
        [param for batch in plan.batches for param in batch.params],
        [grad for batch in plan.batches for grad in batch.grads],
        [x for batch in plan.batches for x in batch.inputs.values() if isinstance(x, torch.Tensor)],
        of_params,
        **controls,
    )
