"""Puts a step into a graph, in one of three ways.

Note [A step in a graph]
Dynamo guards all that it traces, so tracing the walk over groups and state costs time in every
step, and a new graph whenever the walk would go another way. So where the compiled function has
nothing else to do with the optimizer, its graph is one `_opaque_step_` with no parameters, whose
kernel takes an eager step. Two things would make that wrong: the function has changed an object
before the step, which Dynamo holds back until the graph has run; or it uses the optimizer's tensors
through another input, and the compiler cannot know in which order.

Then the graph holds the public ops, after `_begin_step_`. If it cannot hold the state or the rule,
it gets `_opaque_step_` with its own weights, gradients and hyperparameters.
"""

import weakref
from collections.abc import Sequence

import torch

from .. import _shards
from .._library import VENDORS
from .._rules import bucket as bucket_module
from .._rules import options
from .._rules.bucket import Controls, as_scalar
from .._rules.kernels import any_draws
from .._rules.step import Step
from .._state.entries import arrays_in
from .._state.specs import format_of
from .._tensors import HOST, PLAIN_TYPES
from .._torch.compiler import TracedFrame, mark_static_address, run_while_tracing
from .._torch.dispatcher import tensors_in
from .._torch.tensors import storage_id
from . import upkeep
from .buckets import collect, scalars_of, tensors_of
from .context import Share
from .execute import Executor, Norm, advance_running_scalars, find_controls, run_buckets
from .graph_ops import Link, tokens


class Tracer:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._context = executor, executor.context
        self._declined_trace: object = None
        self.token, _ = tokens.issue(Link(weakref.proxy(executor)))

    def step(self, scaling: Controls, grad_norm: Norm) -> None:
        """Under a compiler, a tracer or a dispatch mode."""
        context = self._context
        if torch.compiler.is_dynamo_compiling() and self._stands_alone():
            return self._call_opaque_op(None, scaling, grad_norm)
        shares = context.with_gradients()
        indices = tuple([tuple(share.indices) for share in shares])
        if torch.compiler.is_compiling():
            self._prepare(indices)
        if self._must_be_opaque(indices):
            self._call_opaque_op(shares, scaling, grad_norm)
        elif torch.compiler.is_compiling():
            self._call_public_ops(shares, scaling, grad_norm)
        else:
            self._executor.step(scaling, grad_norm)

    def _call_opaque_op(self, shares: list[Share] | None, scaling: Controls, norm: Norm) -> None:
        context, op = self._context, torch.ops.deepspeed._opaque_step_.default
        given: list[object] = [None, [], [], []]
        if shares is not None:
            members = [number for *_, indices in shares for number in (len(indices), *indices)]
            given = [members, *tensors_of(context, shares)[1:3], scalars_of(context)]
        if norm is not None:  # `clip_grad_norm_` gives a DTensor for DTensors
            norm = _shards.gathered(norm) if torch.is_tensor(norm) else as_scalar(norm, HOST)
        fuses = torch.compiler.is_compiling()
        reports = [context.reports.grad_norm, context.reports.skipped]
        op(self.token, *given, reports, **scaling, grad_norm=norm, fuses=fuses)

    def _call_public_ops(self, shares: list[Share], scaling: Controls, grad_norm: Norm) -> None:
        context, is_exported = self._context, self._is_exported()
        options.check_one_clipping_norm(context.name, context.groups)
        buckets = collect(context, tensors_of(context, shares), with_seeds=is_exported)
        controls = find_controls(context, buckets, scaling, grad_norm)
        step = Step(context.store, controls, context.kinds, running=context.running())
        if buckets and not is_exported:  # an exported graph has public ops alone
            gate = torch.zeros((), dtype=torch.float32, device=buckets[0].inputs["lr"].device)
            draws = any([any_draws(bucket.members) for bucket in buckets])
            count = options.first_numbers(context.groups)[-1] if draws else 0
            begin = torch.ops.deepspeed._begin_step_.default
            step = step._replace(keys=begin(self.token, gate, count, len(controls) > 0))
            for bucket in buckets if len(buckets) > 1 else []:
                step.check(bucket, gate)
            for bucket in buckets:  # adding this 0 makes every op of the graph wait for those
                bucket.inputs["lr"] = bucket.inputs["lr"] + as_scalar(gate, bucket.place.device)
        if buckets:
            run_buckets(context.rules, step, buckets, context.reports.of_params)
        advance_running_scalars(context, controls, ())
        context.reports.note_controls(controls)

    @run_while_tracing
    def _is_exported(self) -> bool:
        # Asked here, as Dynamo in torch 2.11 takes is_exporting() for true wherever it traces it.
        return torch.compiler.is_exporting()

    @run_while_tracing
    def _prepare(self, indices: tuple[tuple[int, ...], ...]) -> None:
        self._make_state(self._context.shares_of(indices))

    def _make_state(self, shares: list[Share]) -> None:
        """Outside the graph, so that it needs no eager step first."""
        context = self._context
        with context.lock:
            upkeep.begin_step(context)
            upkeep.create_state(context, shares)
            upkeep.compact(context)
        scalars = [group[name] for group in context.groups for name in context.rules.running]
        for tensor in (*arrays_in(context.state.values()), *context.reports.tensors(), *scalars):
            mark_static_address(tensor)

    @run_while_tracing
    def _must_be_opaque(self, indices: tuple[tuple[int, ...], ...]) -> bool:
        """Whether a graph cannot hold these parameters' state, or their rule's ops."""
        context, groups = self._context, self._context.groups_by_param()
        has_new_keys = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        for param in context.params_in(context.shares_of(indices)):
            rule = context.rules.rule_for(groups[param], param)
            format = format_of(rule.states, groups[param], param.dtype)
            is_traceable = rule.shards_are_traceable or not _shards.is_sharded(param)
            is_traceable &= not (context.rules.update_all and context.norm_group)
            if context.store.on_host or not (
                is_traceable and rule.is_traceable and format.is_native
            ):
                return True
            # A vendor's kernel for a rule's own op takes numbers for keys, which a graph would fix.
            own_op = "fused_muon_" if rule.has_matrices else rule.kernel.op
            is_replaced = own_op and context.kinds.of(own_op, param.device.type) == VENDORS
            if is_replaced and format.draws and has_new_keys:
                return True
        return False

    @run_while_tracing
    def _stands_alone(self) -> bool:
        """Whether the function that is being traced may leave the whole step to the op."""
        context, frame = self._context, TracedFrame()
        is_declined = frame.identity is self._declined_trace
        if is_declined or torch.compiler.is_exporting() or frame.has_changed_objects():
            return False
        params = [param for group in context.groups for param in group["params"]]
        is_graphed = any(param.device.type == bucket_module.GRAPHED_DEVICE for param in params)
        if is_graphed and frame.wants_cuda_graphs():  # a replay would run no Python
            return False
        self._make_state(context.those(lambda param: param.grad is not None))
        arrays, grads = [*arrays_in(context.state.values())], [param.grad for param in params]
        ours, identity = _storages(tensors_in([context.groups, grads, arrays])), frame.identity

        def shares_memory(inputs: list[object]) -> bool:
            found = not ours.isdisjoint(_storages(inputs))
            self._declined_trace = identity if found else None
            return found

        frame.restart_if(shares_memory)
        return True


def _storages(values: Sequence[object]) -> set[int]:
    tensors = map(_shards.local, values)
    return {storage_id(x) for x in tensors if type(x) in PLAIN_TYPES and x.layout == torch.strided}
