"""Adafactor. Its kernel does a whole step, unless the tensors are sharded."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _shards
from .._checks import refuse
from .._codecs.base import Entries
from .._codecs.random_bits import next_count
from .._declarations import Input
from .._state.specs import StateSpec
from .._values import Group
from ..portable import factors
from ..portable.scalars import Scalars
from .bucket import Bucket
from .lamb import squared_norms_of_all_shards
from .rule import Results, Rule, rule_of_kernel
from .rule_sets import RuleSet
from .step import Half, Step

_OF_A_MATRIX = (
    StateSpec("row_var", shape=lambda shape: (*shape[:-1], 1)),
    StateSpec("col_var", shape=lambda shape: (*shape[:-2], 1, *shape[-1:])),
)
_OF_A_VECTOR = (StateSpec("variance", shape=lambda shape: shape),)

_AS_IN_TORCH = {"scale_parameter": True, "relative_step": True, "beta1": None}
_NOT_FOR_TORCH = "torch.optim.Adafactor cannot go on with this run"
"""Torch's class ignores those three options, and would silently take other steps. So with other
values a checkpoint has this as a third item of `eps`, on which its step fails."""


def _with_factors(step: Step, buckets: list[Bucket]) -> list[Bucket]:
    """Every rank advances the whole statistics. One all-reduce serves all tensors.

    In the result, each shard has its factors in place of the statistics.
    """
    measured = []
    for bucket in buckets:
        for member in bucket.members:
            dims = member.param.dim()
            summed = [[dims - 1], [dims - 2]] if dims >= 2 else [[]]
            statistics = member.state[: len(summed)]
            device, dtype = statistics[0].device, statistics[0].dtype
            scalars = Scalars({**bucket.inputs, **step.controls}, device, dtype)
            places = [_shards.place_of_shard(member.param, each, device) for each in summed]
            sums = [*map(torch.zeros_like, statistics)]
            for whole, place, own in zip(
                sums, places, factors.square_sums(member.grad, scalars), strict=True
            ):
                whole[place] = own.to(device)
            measured.append((member, scalars, places, sums))
    sharding = buckets[0].place.sharding
    assert sharding is not None
    sharding.sum_each_over_shards_([each for *_, sums in measured for each in sums])
    changed = {}
    for member, scalars, places, sums in measured:
        count = next_count(member.step.reshape(())).to(sums[0].dtype)
        made = factors.advance(member.state[: len(sums)], sums, count, scalars)
        shards = [whole[place] for whole, place in zip(made, places, strict=True)]
        changed[member.number] = member._replace(state=[*shards, *member.state[len(shards) :]])
    return [each._replace(members=[changed[x.number] for x in each.members]) for each in buckets]


def _update_shards(step: Step, buckets: list[Bucket]) -> Results:
    buckets = _with_factors(step, buckets)
    norms = squared_norms_of_all_shards(step, buckets)
    # The kernel divides by its shard's size, so it gets that shard's share of each sum.
    for member in (member for bucket in buckets for member in bucket.members):
        norms[member.number].mul_(member.weight.numel() / max(member.param.numel(), 1))
    return step.run_kernel(buckets, Half(norms))


class _MayBeNone(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        value = super().read(group)
        return 0.0 if value is None else value


class _HasDefaultEps(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return group["eps"][0] is None


def _as_the_class_keeps_it(declared: Input) -> Input:
    if declared.name == "default_eps1":
        return _HasDefaultEps(*declared._replace(key=""))
    return _MayBeNone(*declared) if declared.name in ("beta1", "eps1") else declared


def _rule(kernel: str, statistics: tuple[StateSpec, ...]) -> Rule:
    rule = rule_of_kernel(kernel)
    return rule._replace(
        name=f"{kernel} with {statistics[0].name}",
        states=(*statistics, *rule.states),
        inputs=tuple(map(_as_the_class_keeps_it, rule.inputs)),
        update_shards=_update_shards,
        shards_are_traceable=False,
    )


class AdafactorRules(RuleSet):
    rules = tuple(
        _rule(kernel, statistics)
        for kernel in ("adafactor", "adafactor_momentum")
        for statistics in (_OF_A_MATRIX, _OF_A_VECTOR)
    )

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        is_vector = isinstance(param, torch.nn.UninitializedParameter) or param.dim() < 2
        return self.rules[2 * (group["beta1"] is not None) + is_vector]

    def to_save(self, group: Group) -> Group:
        is_torchs = all(group[name] == value for name, value in _AS_IN_TORCH.items())
        return group if is_torchs else {**group, "eps": (*group["eps"], _NOT_FOR_TORCH)}

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        if "decay_rate" in theirs:
            return _from_transformers(owner, name, theirs)
        if "beta2_decay" in theirs:
            eps = theirs.get("eps", ())
            is_marked = isinstance(eps, tuple | list) and tuple(eps[2:]) == (_NOT_FOR_TORCH,)
            return {**_AS_IN_TORCH, **theirs, **({"eps": tuple(eps[:2])} if is_marked else {})}
        if "lr" in theirs:  # one without options is fine
            refuse(owner, name, "a group of an Adafactor's", f"one with the keys {list(theirs)}")
        return theirs

    def translated_state(self, saved: Entries, group: Group, param: torch.Tensor) -> Entries:
        if "RMS" not in saved:  # only transformers' class has that
            return saved
        state = {key: value for key, value in saved.items() if key != "RMS"}
        if "exp_avg_sq" in state:
            state["variance"] = state.pop("exp_avg_sq")
        if "exp_avg_sq_row" in state and "exp_avg_sq_col" in state:
            state["row_var"] = state.pop("exp_avg_sq_row").unsqueeze(-1)
            state["col_var"] = state.pop("exp_avg_sq_col").unsqueeze(-2)
        return state

    def states_to_load(self, saved: Entries) -> tuple[StateSpec, ...]:
        return _OF_A_VECTOR if "variance" in saved else _OF_A_MATRIX


def _from_transformers(owner: str, name: str, theirs: Group) -> Group:
    group = dict(theirs)
    if group.pop("warmup_init", False):
        expected = "warmup_init=False (set that in the checkpoint, and warm up with a scheduler)"
        refuse(owner, name, expected, "warmup_init=True")
    if group["weight_decay"] and (group["scale_parameter"] or group["relative_step"]):
        expected = (
            "no weight_decay beside scale_parameter or relative_step (transformers multiplies it "
            "by the scaled step, and we by lr, so set it anew after loading it as 0)"
        )
        refuse(owner, name, expected, f"weight_decay={group['weight_decay']}")
    group.update(beta2_decay=group.pop("decay_rate"), d=group.pop("clip_threshold"))
    if group["relative_step"]:  # its limit of the step is fixed
        group["lr"] = 1e-2
    return group
