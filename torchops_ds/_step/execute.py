"""Takes a step: by the packed op where that can, and otherwise bucket by bucket."""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from .. import _shards
from .._checks import refusing_as
from .._interrupts import deferred_interrupt
from .._operands import local_arrays
from .._rules import options
from .._rules.bucket import Bucket, Controls, alike, scalars_on
from .._rules.rule_sets import RuleSet
from .._rules.step import Step
from .._stores.threads import host_threads
from .._tensors import HOST
from .._torch.dispatcher import below_inplace_or_view, is_intercepted
from . import clipping, reports, upkeep
from .buckets import Tensors, collect, given_inputs, tensors_of
from .context import Context, Share
from .packed import PackedCall, Packer

Norm = float | Tensor | None
Some = Sequence[Share] | None
"""The parameters to step, at a cost for those alone. None stands for all that have gradients."""
Plan = PackedCall | list[Bucket]
"""The tensors of a step, in the form that its route takes. Both give the same bits."""


class Executor:
    def __init__(self, context: Context) -> None:
        self.context, self.packer = context, Packer(context)

    def step(
        self, scaling: Controls, grad_norm: Norm, given: Tensors | None = None, fuses: bool = False
    ) -> None:
        """`scaling` is from a GradScaler, `grad_norm` from the user, and `given` from a graph."""
        context = self.context
        upkeep.begin_step(context)
        plan = self.plan() if given is None else self._buckets(None, given=given)
        controls = find_controls(context, plan, scaling, grad_norm)
        with deferred_interrupt() if context.rules.running else contextlib.nullcontext():
            self.run(plan, controls, context.reports.of_params, fuses=fuses)
            advance_running_scalars(context, controls, given.scalars if given else ())
        context.reports.note_controls(controls)
        upkeep.end_step(context, was_packed=isinstance(plan, PackedCall))

    def plan(self, some: Some = None, with_grads: bool = True) -> Plan:
        """It makes the state that is missing, and changes no weight."""
        if is_intercepted():  # a tracer or a mode must see the public ops
            return self._buckets(some, with_grads)
        call = self.packer.find(some, with_grads)
        return self._buckets(some, with_grads) if isinstance(call, str) else call

    def run(
        self, plan: Plan, controls: Controls, of_params: Tensor | None, fuses: bool = False
    ) -> None:
        """`of_params` gets the rule's reports."""
        if isinstance(plan, PackedCall):
            with self._threads_for(plan.dtensors[0] if plan.dtensors else plan.params[0]):
                if plan.run(controls, of_params):
                    return
            # The buckets either say what is wrong, or can take what one call cannot.
            self.check(plan := self._buckets(plan.some), controls)
        if not plan and self.context.rules.update_all and self.context.norm_group:
            self._run_buckets([], controls, of_params, fuses)  # the other ranks would wait
        if plan:
            self.context.counts.may_have_advanced = True
            threads = self._threads_for(plan[0].members[0].param)
            # Between two ops, Ctrl-C would leave the step half done.
            with deferred_interrupt(), threads, self.context.store.stepping():
                self._run_buckets(plan, controls, of_params, fuses)

    def check(self, plan: Plan, controls: Controls, with_grads: bool = True) -> None:
        """Raise what running the plan would, and change nothing."""
        if isinstance(plan, PackedCall):
            plan = [] if plan.passes_checks() else self._buckets(plan.some, with_grads)
        step = Step(self.context.store, controls, self.context.kinds)
        for bucket in plan:
            name = f"{self.context.name}: param_groups[{bucket.group_number}]"
            with refusing_as(name), below_inplace_or_view():
                step.check(bucket, bucket.inputs["lr"], with_grads)

    def _threads_for(self, param: Tensor) -> contextlib.AbstractContextManager[None]:
        is_the_hosts = self.context.store.offloads or _shards.are_on_the_host(param)
        return host_threads() if is_the_hosts else contextlib.nullcontext()

    def _buckets(
        self, some: Some, with_grads: bool = True, given: Tensors | None = None
    ) -> list[Bucket]:
        context = self.context
        if some is not None:
            return collect(context, tensors_of(context, some, with_grads))
        context.check_groups()
        buckets = collect(context, given or tensors_of(context, context.with_gradients()))
        upkeep.compact(context)
        return buckets

    def _run_buckets(
        self, buckets: list[Bucket], controls: Controls, of_params: Tensor | None, fuses: bool
    ) -> None:
        context, store = self.context, self.context.store
        if store.offloads:  # the host waits here, once for all buckets
            controls = scalars_on(HOST, controls)
            buckets = [each._replace(inputs=scalars_on(HOST, each.inputs)) for each in buckets]
        # An op checks its own bucket, but only when earlier ones have moved, and never sees the
        # state of a store that takes it in pieces.
        unchecked = None
        if not (store.on_host or context.rules.update_all):
            first = _in_order(buckets)[0][0]
            unchecked = first if not first.update() and first.members[0].format.is_native else None
        self.check([each for each in buckets if each is not unchecked], controls)
        params = (member.param for bucket in buckets for member in bucket.members)
        if store.on_host and upkeep.adopt_state(context, params):
            buckets = [_with_state_found_anew(context, each) for each in buckets]
        step = Step(store, controls, context.kinds, fuses=fuses, running=context.running())
        run_buckets(context.rules, step, buckets, of_params)


def find_controls(context: Context, plan: Plan, scaling: Controls, grad_norm: Norm) -> Controls:
    """Adds the arguments for clipping, and takes the gradients' norm if they need it."""
    if len(plan) == 0 and context.norm_group is None:
        return {}  # with a norm group, the other ranks would wait for this one's norm
    limit, scale = options.max_grad_norm(context.groups[0]), scaling.get("grad_scale")
    if grad_norm is not None:
        norm = clipping.given_norm(context.name, grad_norm, limit)
    elif limit == 0:
        return scaling
    else:
        if isinstance(plan, PackedCall):
            norm = clipping.norm_over_places(plan.places, scale)
        else:
            norm = clipping.global_grad_norm(plan, scale)
        norm = norm if context.norm_group is None else context.norm_group.combine(norm)
    return {**scaling, "grad_norm": norm, "max_grad_norm": float(limit)}


def _in_order(buckets: list[Bucket]) -> list[list[Bucket]]:
    """Those that step together. Matrices come first, as their workspace may not fit."""
    every = alike(buckets, by_rule=True)
    first = [each for each in every if each[0].rule.has_matrices]
    return first + [each for each in every if not each[0].rule.has_matrices]


def advance_running_scalars(
    context: Context, controls: Controls, scalars: Sequence[Tensor]
) -> None:
    """`scalars` are as in Tensors."""
    if (running := context.running()) is not None:
        rule, inputs = context.rules.rules[0], []
        for number, group in enumerate(context.groups):
            inputs.append({each.name: each.read(group) for each in rule.inputs})
            inputs[-1].update(given_inputs(context, rule, number, scalars))
        context.rules.advance(running, inputs, controls)


def run_buckets(
    rules: RuleSet, step: Step, buckets: list[Bucket], of_params: Tensor | None
) -> None:
    if rules.update_all is not None:
        rules.update_all(step, buckets)
        return
    results: list[tuple[Bucket, Tensor | None]] = []
    for some in _in_order(buckets):
        update = some[0].update()
        found = step.run_kernel(some) if update is None else update(step, some)
        results += zip(some, found, strict=True)
    if of_params is not None:
        reports.write(of_params, results)


def _with_state_found_anew(context: Context, bucket: Bucket) -> Bucket:
    members = []
    for member in bucket.members:
        entries = context.state[member.param]
        state = local_arrays(member.format, [entries[key] for key in member.format.keys])
        members.append(member._replace(step=entries["step"], state=state))
    return bucket._replace(members=members)
