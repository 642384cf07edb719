"""Muon's stages. The first and the last take each element alone, so any store can run them.

With offloading they still run on the device, as their state is smaller than their workspace.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._codecs import LowBits, StateCodec
from ..._declarations import KERNELS, Input
from ..._operands import with_states
from .. import kernels
from ..bucket import Bucket, Controls
from ..rule import Results, Rule, rule_of_kernel
from ..step import Step
from .exchange import cost, orthogonalize_shards_
from .iteration import Iteration, flat_coefficients
from .neurons import VARIANCES, normalize_neurons_
from .orthogonal import orthogonalize_

FIRST_PASS = KERNELS["muon_direction"]
_LAST_PASSES = {False: KERNELS["plain_sgd"], True: KERNELS["cautious_sgd"]}

_ELEMENTS_OF_A_RANK = 1 << 24

Updates = dict[int, torch.Tensor]
"""A workspace for each parameter, by its number."""


def _update(step: Step, buckets: list[Bucket]) -> Results:
    """A graph cannot hold the stages, and a vendor may have a kernel for them: hence the op."""
    if step.store.on_host or not buckets[0].members[0].format.is_native:
        return take_stages(step, buckets)
    for bucket in buckets:
        members, op = bucket.members, "fused_muon_"
        arguments = {**kernels.for_own_op(members), **bucket.inputs, **step.controls_for(bucket)}
        if not all([each.format.fits_own_op for each in members]):
            arguments["stochastic_rounding"] = kernels.any_rounds(members)
        if step.keys is not None and kernels.any_draws(members):
            op = "fused_muon_keyed_"
            arguments["rounding_keys"] = kernels.keys_in_a_tensor(members, step.keys)
        kernels.call_op(op, members, arguments)
    return [None for _ in buckets]


def take_stages(step: Step, buckets: list[Bucket]) -> Results:
    with step.marking_on_failure(buckets):
        for some in _in_rounds(buckets):
            updates = _advance_momentum(step, some)
            _orthogonalize_(some, updates)
            if some[0].members[0].format.has_statistics:
                normalize_neurons_(step, some, updates)
            _move_weights(step, some, updates)
            del updates  # before the next round makes its own
    return [None for _ in buckets]


def _advance_momentum(step: Step, buckets: list[Bucket]) -> Updates:
    """The kernel writes each direction to a workspace, which it gets in place of the weight."""
    passes, updates = [], {}
    for bucket in buckets:
        # Copies, as it is the last stage that advances the counts.
        counts = torch.stack([each.step.reshape(()) for each in bucket.members]).unbind()
        members = []
        for member, count in zip(bucket.members, counts, strict=True):
            dtype = torch.promote_types(member.weight.dtype, torch.float32)
            # Zeros, as a skipped step writes nothing.
            updates[member.number] = workspace = torch.zeros_like(member.weight, dtype=dtype)
            (member,) = with_states(
                [member], lambda codec: isinstance(codec, StateCodec) and not codec.is_statistic
            )
            members.append(member._replace(weight=workspace, step=count))
        passes.append(bucket._replace(members=members))
    step.run_kernel(passes)
    return updates


def _iterations(buckets: list[Bucket]) -> list[Iteration]:
    """One for each parameter."""
    of_buckets = ((Iteration.read(MUON.name, each.inputs), each.members) for each in buckets)
    return [iteration for iteration, members in of_buckets for _ in members]


def _orthogonalize_(buckets: list[Bucket], updates: Updates) -> None:
    if buckets[0].place.sharding is None:
        orthogonalize_([*updates.values()], _iterations(buckets))
    else:
        params = [member.param for bucket in buckets for member in bucket.members]
        orthogonalize_shards_(params, [*updates.values()], _iterations(buckets))


def _move_weights(step: Step, buckets: list[Bucket], updates: Updates) -> None:
    """Plain SGD takes the update for its gradient. It must skip if the first stage has."""
    given, controls = step.controls, Controls()
    if "found_inf" in given:
        controls["found_inf"] = given["found_inf"]
    if "grad_norm" in given:
        controls["grad_norm"], controls["max_grad_norm"] = given["grad_norm"] * 0, 1.0
    passes = []
    for bucket in buckets:
        rule = bucket.rule._replace(kernel=_LAST_PASSES[bucket.inputs["cautious_decay"]])
        weights = with_states(bucket.members, lambda x: isinstance(x, LowBits))
        members = [each._replace(grad=updates[each.number]) for each in weights]
        inputs = {**bucket.inputs, "maximize": False}
        passes.append(bucket._replace(rule=rule, inputs=inputs, members=members))
    step._replace(controls=controls).run_kernel(passes)


def rounds(numels: Sequence[int], costs: Sequence[int], ranks: int) -> Iterator[list[int]]:
    """The indices of each round. Equal tensors go together, and each rank gets at least one."""
    members: list[int] = []
    size = 0
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        if len(members) >= ranks and size + numels[index] > ranks * _ELEMENTS_OF_A_RANK:
            yield sorted(members)
            members, size = [], 0
        members.append(index)
        size += numels[index]
    if members:
        yield sorted(members)


def _in_rounds(buckets: list[Bucket]) -> Iterator[list[Bucket]]:
    """Smaller buckets that take all stages in turn, which bounds the workspace."""
    sharding = buckets[0].place.sharding
    every = [(number, member) for number, each in enumerate(buckets) for member in each.members]
    shapes = [member.param.shape for _, member in every]
    costs = [*map(cost, shapes, _iterations(buckets))]
    ranks = 1 if sharding is None else sharding.ranks()
    for chosen in rounds([shape.numel() for shape in shapes], costs, ranks):
        shares = itertools.groupby((every[index] for index in chosen), lambda each: each[0])
        yield [buckets[number]._replace(members=[x for _, x in some]) for number, some in shares]


class _Coefficients(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return flat_coefficients(group["ns_coefficients"], group["ns_steps"])


class _OffUnlessSet(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return group.get(self.key, False)


MUON = rule_of_kernel(FIRST_PASS.name)._replace(
    name="muon",
    inputs=(
        *FIRST_PASS.inputs,
        _Coefficients(*Input.verbatim("ns_coefficients")),
        *map(Input.verbatim, (*Iteration._fields[1:], "normuon_beta")),
        _OffUnlessSet(*Input.verbatim("cautious_decay")._replace(kind="flag")),
    ),
    update=_update,
    update_shards=take_stages,
    has_matrices=True,
    shards_are_traceable=False,
)
NORMUON = {
    matrices: MUON._replace(
        name=f"normuon, {matrices}",
        states=(*MUON.states, variance),
    )
    for matrices, variance in VARIANCES.items()
}


def rule_of(options: Mapping[str, Any]) -> Rule:
    """Muon's, for a group or for the arguments of the op."""
    is_plain = options.get("normuon_beta") is None
    return MUON if is_plain else NORMUON[options.get("matrices") or "flattened"]
