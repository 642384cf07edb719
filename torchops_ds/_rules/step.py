"""Takes buckets through the store to their kernel. A rule's `update` is made of these methods."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .._codecs import Floats, LowBits, random_bits
from .._declarations import KERNELS
from .._library import VENDORS, KernelKinds
from .._operands import Format, Operands, with_states
from .._stores.memory import Store
from .._stores.task import Task
from ..portable.scalars import Scalars
from ..portable.values import Values
from . import kernels, unfinished
from .bucket import Bucket, Controls, scalars_on
from .rule import Results
from .running import Running

Function = Callable[[Bucket], Tensor | None]
"""Updates a bucket in place. Its result, if any, has a row for each parameter."""


class Half(NamedTuple):
    """One pass of a kernel that has two, for tensors whose norms span several ranks."""

    norms: Mapping[int, Tensor] | None = None
    """For the second pass, each parameter's squared norms by its number. The first returns them."""


class Step(NamedTuple):
    """What all buckets of one step share."""

    store: Store
    controls: Controls
    kinds: KernelKinds
    keys: Tensor | None = None
    """In a graph, every parameter's rounding key by its number. They replace those of Operands."""
    fuses: bool = False
    """Whether the user has compiled this step, so that a rule in Python may compile too."""
    running: Running | None = None
    """For a rule set that has running scalars."""

    def run(self, function: Function, buckets: list[Bucket]) -> Results:
        """Call `function` on each bucket, whole or piece by piece, as the store sees fit."""
        tasks = []
        for bucket in buckets:
            # Matrices are multiplied beside the weights, so there the state comes to them.
            on_the_device = bucket.rule.has_matrices
            call = _on_the_device if on_the_device and self.store.offloads else _on_members
            is_whole = bucket.rule.kernel.two_passes or bucket.members[0].format.has_statistics
            update = functools.partial(call, function, bucket)
            only_reads = bucket.rule.kernel.only_measures
            tasks.append(Task(bucket.members, update, is_whole, on_the_device, only_reads))
        return self.store.run(tasks)

    def run_kernel(self, buckets: list[Bucket], half: Half | None = None) -> Results:
        return self.run(functools.partial(self.call_kernel, half), buckets)

    def check(self, bucket: Bucket, gate: Tensor, with_grads: bool = True) -> None:
        """Raise what the bucket's kernel would, and change nothing."""
        kernel, members, first = bucket.rule.kernel, bucket.members, bucket.members[0].format
        lacks_statistics = not kernel.factored or bucket.place.sharding is not None
        if own := bucket.rule.own_states:
            for member in with_states(members, lambda x: x.key in own):
                member.expect_fit(bucket.rule.name)
            members = with_states(members, lambda x: x.key not in own)
        if first.is_native and bucket.rule.is_traceable:
            others = kernels.hyperparameters_of(kernel, bucket.inputs)
            if first.has_statistics and lacks_statistics:
                members = with_states(members, lambda x: not x.is_statistic)
        else:  # no op will see its states
            for member in members:
                member.expect_fit(bucket.rule.name)
            members = with_states(members, lambda x: isinstance(x, LowBits))
            kernel, others = KERNELS["plain_sgd"], {}
        arguments = {**kernels.for_fused_step(kernel, members, self.keys), **others}
        arguments.update(self.controls_for(bucket), grads=arguments["grads"] if with_grads else [])
        arguments.update(host_state=self.store.on_host, lacks_statistics=lacks_statistics)
        torch.ops.deepspeed._check_step_.default(gate, **arguments)

    def controls_for(self, bucket: Bucket) -> Controls:
        return scalars_on(bucket.members[0].weight.device, bucket.controls or self.controls)

    def marking_on_failure(self, buckets: list[Bucket]) -> AbstractContextManager[None]:
        """A context in which an error leaves the step of these buckets marked as half done."""
        # A store on the host knows by itself whether a step has begun.
        marked = [] if self.store.on_host else buckets
        return unfinished.marking_on_failure([x.step for each in marked for x in each.members])

    def call_kernel(self, half: Half | None, bucket: Bucket) -> Tensor | None:
        """On members that the store has brought together."""
        kernel, members = bucket.rule.kernel, bucket.members
        if not members[0].format.is_native:
            results = [self._call_on_floats(half, bucket, member) for member in members]
            return torch.cat(results) if kernel.two_passes else None  # type: ignore[arg-type]
        inputs = scalars_on(members[0].weight.device, bucket.inputs)
        if half is None and kernel.op is not None and self._prefers(kernel.op, members):
            op, arguments = kernel.op, kernels.for_own_op(members)
            names = [*[each.name for each in kernel.inputs], "maximize"]
            arguments.update({name: inputs[name] for name in names})
        else:
            op, arguments = "fused_step_", kernels.for_fused_step(kernel, members, self.keys)
            arguments.update(kernels.hyperparameters_of(kernel, inputs))
        if half is not None and half.norms is not None:
            arguments["squared_norms"] = torch.stack([half.norms[x.number] for x in members])
        elif half is not None:
            arguments["norms_only"] = True
        result = kernels.call_op(op, members, {**arguments, **self.controls_for(bucket)})
        return result if kernel.two_passes else None

    def _prefers(self, own_op: str, members: list[Operands]) -> bool:
        """Wherever that op can take the step, unless a vendor has replaced only `fused_step_`."""
        needs_a_key_tensor = self.keys is not None and kernels.any_draws(members)
        if needs_a_key_tensor or not all([each.format.fits_own_op for each in members]):
            return False
        device = members[0].weight.device.type
        is_replaced = self.kinds.of(own_op, device) == VENDORS
        return is_replaced or self.kinds.of("fused_step_", device) != VENDORS

    def _call_on_floats(self, half: Half | None, bucket: Bucket, member: Operands) -> Tensor | None:
        """For a codec that the kernels do not know: decode, step and encode."""
        member, old = member.in_element_order(), member.format
        key = member.rounding_key if self.keys is None else self.keys[member.number]
        start = random_bits.start_of(key, random_bits.next_count(member.step))
        values = Values(
            member,
            Scalars(bucket.controls or self.controls, member.weight.device, torch.float32),
            start,
        )
        statistics, floats = values.statistics(), [each.contiguous() for each in values.states()]
        codecs = [Floats(name, torch.float32) for name in bucket.rule.kernel.states]
        format = Format([*old.states[: len(statistics)], *codecs], old.low_bits, old.stochastic)
        state = [*statistics, *floats, *(member.state[-1:] if old.low_bits else [])]
        decoded = member._replace(format=format, state=state)
        # The kernel sees floats, and so cannot tell that a variance may be rounded to 0.
        eps = {name: values.safe_eps(x) for name, x in bucket.inputs.items() if name == "eps"}
        inputs = {**bucket.inputs, **eps}
        result = self.call_kernel(half, bucket._replace(members=[decoded], inputs=inputs))
        values.store_states(*floats)
        return result


def _on_members(function: Function, bucket: Bucket, members: list[Operands]) -> Tensor | None:
    return function(bucket._replace(members=members))


def _on_the_device(function: Function, bucket: Bucket, members: list[Operands]) -> Tensor | None:
    """`function` gets copies of the state, and what it leaves in them goes back."""
    moved = []
    for each in members:
        grad, step, *state = (x.to(each.weight.device) for x in (each.grad, each.step, *each.state))
        moved.append(each._replace(grad=grad, step=step, state=state))
    result = function(bucket._replace(members=moved))
    for old, new in zip(members, moved, strict=True):
        for array, copy in zip((old.step, *old.state), (new.step, *new.state), strict=True):
            if copy is not array:
                array.copy_(copy)
    return result
