"""Adafactor. Its op does a whole step. The stages here are for tensors that are sharded."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _shards
from .._checks import refuse
from .._declarations import Input
from .._state.buffers import Buffer
from .._state.codecs.base import Entries
from .._state.random_bits import next_count
from .._values import Group
from ..portable import factors
from ..portable.operands import Settings
from .batch import Batch
from .kernels import Step, op_stage, rule_of_kernel
from .lamb import sum_over_shards
from .rule import Kind, Rule, Stage
from .rule_sets import RuleSet

_OF_A_MATRIX = (
    Buffer("row_var", shape=lambda shape: (*shape[:-1], 1)),
    Buffer("col_var", shape=lambda shape: (*shape[:-2], 1, *shape[-1:])),
)
_OF_A_VECTOR = (Buffer("variance", shape=lambda shape: shape),)

_AS_IN_TORCH = {"scale_parameter": True, "relative_step": True, "beta1": None}
_NOT_FOR_TORCH = "torch.optim.Adafactor cannot go on with this run"
"""Torch's class ignores those three options, and would silently take other steps. So with other
values a checkpoint has this as a third item of `eps`, on which its step fails."""


def _keys_of_statistics(batch: Batch) -> list[str]:
    return [each.name for each in (*_OF_A_MATRIX, *_OF_A_VECTOR) if each.name in batch.arrays]


def _places_of_shard(param: torch.Tensor, device: torch.device) -> list[tuple[torch.Tensor, ...]]:
    """For each statistic, the index of the part that belongs to this rank's shard."""
    indices = [each.to(device) for each in _shards.indices_of_shard(param)]
    if param.dim() < 2:
        return [(*indices,)]
    summed = indices[0].new_zeros([1] * param.dim())
    return [(*indices[:-1], summed), (*indices[:-2], summed, indices[-1])]


def _make_factors(step: Step, batches: list[Batch]) -> None:
    """Every rank advances the whole statistics. One all-reduce serves all tensors.

    The later stages find the shards' factors in place of the statistics.
    """
    members = []
    for batch in batches:
        for i, (param, grad) in enumerate(zip(batch.whole_params, batch.grads, strict=True)):
            statistics = [batch.arrays[key][i] for key in _keys_of_statistics(batch)]
            device, dtype = statistics[0].device, statistics[0].dtype
            settings = Settings({**batch.inputs, **step.controls}, device, dtype)
            places, sums = _places_of_shard(param, device), [*map(torch.zeros_like, statistics)]
            for whole, place, own in zip(
                sums, places, factors.square_sums(grad, settings), strict=True
            ):
                whole[place] = own.to(device)
            members.append((batch, i, statistics, settings, places, sums))
    sharding = batches[0].place.sharding
    assert sharding is not None
    sharding.sum_each_over_shards_([each for *_, sums in members for each in sums])
    for batch, i, statistics, settings, places, sums in members:
        count = next_count(batch.steps[i].reshape(())).to(statistics[0].dtype)
        made = factors.advance(statistics, sums, count, settings)
        for key, whole, place in zip(_keys_of_statistics(batch), made, places, strict=True):
            batch.arrays[key][i] = whole[place]


def _share_the_norms(step: Step, batches: list[Batch]) -> None:
    """The op divides by its shard's size, so it gets that shard's share of each sum."""
    sum_over_shards(step, batches)
    for batch in batches:
        for sums, shard, whole in zip(batch.passed, batch.params, batch.whole_params, strict=True):
            sums.mul_(shard.numel() / max(whole.numel(), 1))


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


def _rule(kernel: str, statistics: tuple[Buffer, ...]) -> Rule:
    rule = rule_of_kernel(kernel)
    return rule._replace(
        name=f"{kernel} with {statistics[0].name}",
        buffers=(*statistics, *rule.buffers),
        inputs=tuple(map(_as_the_class_keeps_it, rule.inputs)),
        stages=(
            Stage(Kind.REDUCE, _make_factors),
            op_stage(Kind.REDUCE, rule.kernel.measure_op),
            Stage(Kind.REDUCE, _share_the_norms),
            op_stage(Kind.REDUCE, rule.kernel.finish_op),
        ),
        shards_are_traceable=False,
    )


class AdafactorRules(RuleSet):
    rules = tuple(
        _rule(kernel, statistics)
        for kernel in ("adafactor", "adafactor_momentum")
        for statistics in (_OF_A_MATRIX, _OF_A_VECTOR)
    )

    def rule_of_group(self, group: Group) -> None:
        return None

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

    def translated_state(self, saved: Entries) -> Entries:
        if "RMS" not in saved:  # only transformers' class has that
            return saved
        state = {key: value for key, value in saved.items() if key != "RMS"}
        if "exp_avg_sq" in state:
            state["variance"] = state.pop("exp_avg_sq")
        if "exp_avg_sq_row" in state and "exp_avg_sq_col" in state:
            state["row_var"] = state.pop("exp_avg_sq_row").unsqueeze(-1)
            state["col_var"] = state.pop("exp_avg_sq_col").unsqueeze(-2)
        return state

    def buffers_to_load(self, saved: Entries) -> tuple[Buffer, ...]:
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
