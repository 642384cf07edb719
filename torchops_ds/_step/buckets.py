"""Makes each parameter's Operands, and sorts them into buckets. Dynamo traces this code."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _shards
from .._checks import refusing_as
from .._codecs.base import Entries
from .._declarations import Input
from .._gradients.on_host import host_values
from .._operands import Format, Operands, local_arrays
from .._rules.bucket import Bucket, Place, as_scalar, inputs_of, scalars_on
from .._rules.rule import Rule
from .._rules.rule_sets import RuleSet
from .._state import seeds
from .._state.specs import format_of
from .._tensors import HOST
from .._torch.dispatcher import below_inplace_or_view
from .._values import Group
from . import upkeep
from .context import Context, Share


class Tensors(NamedTuple):
    """What a step reads of some parameters and their groups, apart from the state."""

    shares: Sequence[Share]
    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    """This rank's shards, in the order of the shares."""
    scalars: Sequence[Tensor] = ()
    """If a graph has computed them: those of `scalars_of`, which replace the groups' own."""


def tensors_of(context: Context, shares: Sequence[Share], with_grads: bool = True) -> Tensors:
    params = context.params_in(shares)
    weights = [_shards.to_local(param) for param in params]
    grads = _shards.local_grads(params) if with_grads else weights
    if context.gradient_offload is not None:
        grads = [*map(host_values, grads)]
    return Tensors(shares, weights, grads)


def _given_by_a_graph(rules: RuleSet) -> list[Input]:
    """Those that ops take as tensors, but for the running scalars: the step changes those."""
    return [x for x in rules.inputs if x.kind == "scalar" and x.key not in rules.running]


def scalars_of(context: Context) -> list[Tensor]:
    """Group by group."""
    declared = _given_by_a_graph(context.rules)
    return [as_scalar(each.read(group), HOST) for group in context.groups for each in declared]


def given_inputs(
    context: Context, rule: Rule, group_number: int, scalars: Sequence[Tensor]
) -> dict[str, Tensor]:
    """A group's share of `scalars_of`, by the names that the rule has for them."""
    declared = _given_by_a_graph(context.rules)
    pairs = zip(declared, scalars[group_number * len(declared) :], strict=False)
    return {each.name: value for each, value in pairs if each in rule.inputs}


def of_group(
    rules: RuleSet,
    group: Group,
    share: Share,
    tensors: Sequence[tuple[Tensor, Tensor, Entries]],
    seed: seeds.Seed,
) -> list[Bucket] | None:
    """From each parameter's weight, gradient and state. None if a state is missing or outdated."""
    buckets: list[Bucket] = []
    formats: dict[tuple[str, torch.dtype], Format] = {}
    params = group["params"]
    for index, (weight, grad, entries) in zip(share.indices, tensors, strict=True):
        param, number = params[index], share.first_number + index
        rule = rules.rule_for(group, param)
        if (kind := (rule.name, param.dtype)) not in formats:
            formats[kind] = format_of(rule.states, group, param.dtype)
        format = formats[kind]
        if (state := format.find(entries)) is None:
            return None
        for bucket in buckets:
            if bucket.rule.name == rule.name and bucket.place.holds(param):
                break
        else:
            inputs = inputs_of(rule, group, param.device)
            buckets.append(bucket := Bucket(rule, Place(param), share.group_number, inputs, []))
        state = state if bucket.place.sharding is None else local_arrays(format, state)
        key = seeds.rounding_key(seed, index, number, param) if format.draws else 0
        bucket.members.append(
            Operands(format, weight, grad, entries["step"], state, param, number, key)
        )
    return buckets


def collect(context: Context, tensors: Tensors, with_seeds: bool = True) -> list[Bucket]:
    """The buckets of these parameters. What their state lacks is made first."""
    if (found := _find(context, tensors, with_seeds)) is None:
        upkeep.create_state(context, tensors.shares)
        found = _find(context, tensors, with_seeds)
    assert found is not None
    for bucket in found if tensors.scalars else ():
        given = given_inputs(context, bucket.rule, bucket.group_number, tensors.scalars)
        bucket.inputs.update(scalars_on(bucket.place.device, given))
    return found


def _find(context: Context, tensors: Tensors, with_seeds: bool) -> list[Bucket] | None:
    buckets: list[Bucket] = []
    groups, states, first = context.groups, context.state, 0
    for share in tensors.shares:
        group, own = groups[share.group_number], slice(first, first + len(share.indices))
        entries = [states[group["params"][index]] for index in share.indices]
        every = list(zip(tensors.weights[own], tensors.grads[own], entries, strict=True))
        seed = group["rounding_seed"] if with_seeds else None
        if (found := of_group(context.rules, group, share, every, seed)) is None:
            return None
        buckets += found
        first += len(share.indices)
    return buckets


def expect_apart(owner: str, params: Sequence[Tensor]) -> None:
    """Raise if two of them share memory, in whichever groups they are."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for weight in map(_shards.local, params):
        by_device.setdefault(weight.device, []).append(weight)
    for here in by_device.values():
        with refusing_as(owner), below_inplace_or_view():
            op = torch.ops.deepspeed._check_step_.default
            op(torch.empty(0), "plain_sgd", here, [], [], [], [])
