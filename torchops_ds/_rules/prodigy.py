"""Prodigy: a pass for the sums that give its estimate `d`, and then Adam's kernel on `d * grad`.

Dynamo traces this code.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import BOUND, NON_NEGATIVE, POSITIVE, SHARE, Range, check_number, refuse
from .._codecs import Floats, LowBits, Samples
from .._codecs.base import RUN, Entries
from .._declarations import Input
from .._operands import Operands, with_states
from .._state import precision
from .._state.specs import LOW_BITS, StateSpec
from .._torch.dispatcher import is_traced
from .._values import Group
from ..portable.rules import correction
from ..portable.scalars import Scalars
from .bucket import Bucket, Controls, alike, as_scalar, inputs_of
from .rule import Results, Rule, rule_of_kernel
from .rule_sets import RuleSet
from .running import Running, dtype_on
from .step import Half, Step

_ADAM, _SUMS = rule_of_kernel("adam"), rule_of_kernel("prodigy_sums")
_OWN = _SUMS.kernel.states
_FOR_ALL_GROUPS = ("beta3", "d0", "d_coef", "growth_rate")
_SAMPLES_AT_ONCE = 16 * RUN


class _Start(StateSpec):
    """`p0` is exact, in the dtype of what it is compared with.

    That is the master or the 16 extra bits, if there are any. 8 extra bits start at random, so
    there the model's own weights follow the updates from the first one, and serve as they are.
    """

    def dtype_for(self, group: Group, param_dtype: torch.dtype) -> torch.dtype:
        low_bits = LOW_BITS.codec_for(group, param_dtype)
        is_its_own = param_dtype in self.codecs and (low_bits is None or low_bits.draws)
        return param_dtype if is_its_own else torch.float32


class _Beta3(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return group["betas"][1] ** 0.5 if group["beta3"] is None else group["beta3"]


def _own_input(name: str, kind: str, valid: Range) -> Input:
    return Input(name, kind, valid, 0, name, name, None, None)


_KEYS_OF_ADAMS_FLAGS = {"adam_w_mode": "decouple", "bias_correction": "use_bias_correction"}
_INPUTS = (
    *(each._replace(key=_KEYS_OF_ADAMS_FLAGS.get(each.name, each.key)) for each in _ADAM.inputs),
    _Beta3(*_own_input("beta3", "scalar", SHARE)),
    _own_input("d0", "number", POSITIVE),
    _own_input("d_coef", "number", NON_NEGATIVE),
    _own_input("growth_rate", "number", BOUND),
    _own_input("safeguard_warmup", "flag", SHARE),
)


def _rule(period: int) -> Rule:
    own = StateSpec("s", sums_for_long=True), _Start("p0", starts_as_weight=True)
    for spec in own:  # neither has codes
        spec.codecs = {
            dtype: codec if period == 1 else Samples(spec.name, dtype, period)
            for dtype, codec in spec.codecs.items()
            if isinstance(codec, Floats)
        }
    name, states = "prodigy" + f" with slice_p={period}" * (period > 1), (*_ADAM.states, *own)
    return Rule(name, states, _INPUTS, _ADAM.kernel, own_states=_OWN, shards_are_traceable=False)


def _sampled(member: Operands) -> Operands:
    """As if the parameter had only the elements that `s` and `p0` are kept for."""
    codec = member.format.states[0]
    assert isinstance(codec, Samples)
    places = codec.places(member.param)

    def samples(tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor.view(-1)[places.start :: places.step]
        return tensor.take(
            torch.arange(len(places), device=tensor.device) * places.step + places.start
        )

    state = [*[x[: len(places)] for x in member.state[:2]], *[samples(x) for x in member.state[2:]]]
    return member._replace(weight=samples(member.weight), grad=samples(member.grad), state=state)


def _measure(step: Step, bucket: Bucket) -> Tensor | None:
    if not isinstance(bucket.members[0].format.states[0], Samples):
        return step.call_kernel(Half(), bucket)
    rows: list[Any] = []
    waiting, count = [], 0  # the samples of a strided tensor are copies
    for member in bucket.members:
        waiting.append(_sampled(member))
        count += waiting[-1].weight.numel()
        if count >= _SAMPLES_AT_ONCE or member is bucket.members[-1]:
            rows.append(step.call_kernel(Half(), bucket._replace(members=waiting)))
            waiting, count = [], 0
    return torch.cat(rows)


def _for_sums(bucket: Bucket, s: Scalars, gain: Tensor, is_on: Any) -> Bucket:
    one = torch.ones_like(gain)
    inputs = {"lr": gain * is_on, "beta3": 1 - one * s.one_minus_beta3 * is_on}
    inputs["weight_decay"] = one * (0 if s.adam_w_mode else s.weight_decay)
    members = with_states(
        bucket.members, lambda x: x.key in _OWN or (isinstance(x, LowBits) and not x.draws)
    )
    return bucket._replace(rule=_SUMS, members=members, inputs={**inputs, "maximize": s.maximize})


def _update_all(step: Step, buckets: list[Bucket]) -> Results:
    running = step.running
    assert running is not None
    first = running.groups[0]
    d, k = first["d"].clone(), first["k"]  # a graph advances them in place

    def scalars_of(inputs: Mapping[str, Any]) -> Scalars:
        return Scalars(inputs, d.device, d.dtype, is_traced())

    shared = scalars_of(buckets[0].inputs if buckets else inputs_of(_RULES[1], first, d.device))
    every = {each.group_number: scalars_of(each.inputs) for each in buckets}
    rates = {number: _rate(s, d, k) for number, s in every.items()}
    fastest, totals = torch.stack([d * 0, *rates.values()]).amax(), d.new_zeros(2)
    for here in alike(buckets, by_rule=False):
        measuring, weights = [], []
        for bucket in here:
            s, rate = every[bucket.group_number], rates[bucket.group_number]
            is_on = rate > 0  # a group at a rate of 0 takes no part
            gain = d / shared.d0 * rate
            if s.safeguard_warmup:  # a slower group must weigh less here, as in the numerator
                gain = torch.where(is_on, d / shared.d0 * d * (rate / fastest), 0)
            measuring.append(_for_sums(bucket, s, gain, is_on))
            weights.append(torch.stack([d / shared.d0 * rate, is_on.to(d.dtype)]))
        rows: list[Any] = step.run(functools.partial(_measure, step), measuring)
        sums = torch.stack([x.to(d).sum(0) * y for x, y in zip(rows, weights, strict=True)]).sum(0)
        if (sharding := here[0].place.sharding) is not None:
            sums = sharding.sum_over_shards(sums.to(dtype_on(sharding.mesh.device_type))).to(d)
        totals = totals + sums
    if running.sum_over_ranks is not None:
        totals = running.sum_over_ranks(totals)
    with step.marking_on_failure(buckets) if not is_traced() else contextlib.nullcontext():
        next_d, is_idle = _advance(running, shared, *totals.unbind())
        moving = [
            _for_adam(each, every[n], step.controls, rates[n], d, next_d, is_idle)
            for each in buckets
            for n in [each.group_number]
        ]
        return step.run_kernel(moving)


def _rate(s: Scalars, d: Tensor, k: Tensor) -> Tensor:
    if not s.bias_correction:
        return d * s.lr
    root = correction(s.one_minus_beta2, k + 1) ** 0.5
    return d * s.lr * root / correction(s.one_minus_beta1, k + 1)


def _advance(
    running: Running, s: Scalars, added: Tensor, denominator: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the next `d`, and whether nothing moves: a skipped step has sums of 0 too."""
    old, is_idle = running.groups[0], denominator == 0
    numerator = s.beta3 * old["d_numerator"] + added
    estimate = (s.d_coef * numerator / denominator).nan_to_num(0, 0, 0)
    d = torch.where(old["d"] == s.d0, old["d"].maximum(estimate), old["d"])
    d_max = old["d_max"].maximum(estimate)
    new = {
        "d": d_max.minimum(d * s.growth_rate),
        "d_max": d_max,
        "d_numerator": numerator,
        "k": old["k"] + 1,
    }
    new = {name: torch.where(is_idle, old[name], value) for name, value in new.items()}
    for group in running.groups:
        running.store(group, new)
    return new["d"], is_idle


def _for_adam(
    bucket: Bucket,
    s: Scalars,
    controls: Controls,
    rate: Tensor,
    d: Tensor,
    next_d: Tensor,
    is_idle: Tensor,
) -> Bucket:
    # Without a momentum, the authors' package scales the gradient by the next d.
    ahead = 1 + (next_d / d - 1) * (s.beta1 == 0)
    decay = s.weight_decay / ahead if s.adam_w_mode else s.weight_decay * d
    changed = {
        "lr": rate * ahead,
        "eps": s.eps * next_d,
        "weight_decay": decay,
        "bias_correction": False,
    }
    scale = (
        as_scalar(controls["grad_scale"], d.device).reshape(()) if "grad_scale" in controls else 1
    )
    own: Controls = {**controls, "grad_scale": scale / d, "found_inf": is_idle | (rate == 0)}
    members = with_states(bucket.members, lambda x: x.key not in _OWN)
    return bucket._replace(
        rule=_ADAM, inputs={**bucket.inputs, **changed}, members=members, controls=own
    )


_RULES = {1: _rule(1)}
"""By `slice_p`. The checks add to it, so that a compiler only has to look."""


class ProdigyRules(RuleSet):
    rules = (_RULES[1],)
    running = ("d", "d_max", "d_numerator", "k")
    update_all = staticmethod(_update_all)

    def rule_for(self, group: Group, param: Tensor) -> Rule:
        if group["slice_p"] not in _RULES:
            self.check("FusedProdigy", group)
        return _RULES[group["slice_p"]]

    def check(self, owner: str, group: Group) -> None:
        if type(period := group["slice_p"]) is not int or period < 1:
            refuse(owner, "slice_p", "an integer >= 1", repr(period))
        if period not in _RULES:
            _RULES[period] = _rule(period)
        if precision.named_dtype(group["state_dtype"]) == torch.float16:
            expected = "another than float16 (the moments are scaled by d, and would underflow)"
            refuse(owner, "state_dtype", expected, "float16")
        for name in ("d", "d_max"):
            check_number(owner, name, group[name], POSITIVE)

    def check_all(self, owner: str, groups: Sequence[Group]) -> None:
        for declared in (each for each in _INPUTS if each.name in _FOR_ALL_GROUPS):
            values = [declared.read(group) for group in groups]
            if len({x for x in values if not isinstance(x, Tensor)}) > 1:
                expected = "one value for all groups, as they share d (beta3=None follows betas[1])"
                refuse(owner, declared.name, expected, values)

    def check_param(self, owner: str, group: Group, param: Any) -> None:
        split = [each for each in getattr(param, "placements", ()) if not each.is_replicate()]
        if group["slice_p"] > 1 and (len(split) > 1 or any(not each.is_shard(0) for each in split)):
            expected = (
                "1 with such shards (it counts elements through whole rows, as FSDP2 has them)"
            )
            refuse(
                owner, "slice_p", expected, f"{group['slice_p']} and placements {param.placements}"
            )

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        if "lr" in theirs and "d" not in theirs:
            refuse(owner, name, "a group of Prodigy's", f"one with the keys {list(theirs)}")
        return {
            key: x for key, x in theirs.items() if key not in ("fsdp_in_use", "d_denom", "d_hat")
        }

    def translated_state(self, saved: Entries, group: Group, param: Tensor) -> Entries:
        """prodigyopt's `s` and `p0` are flat, and it leaves out what it knows to be 0."""
        if not isinstance(saved.get("step"), int) or not all(name in saved for name in _OWN):
            return saved
        state = {"exp_avg": torch.zeros((), device="cpu").expand(param.shape), **saved}
        if saved["p0"].dim() == 0:
            state["p0"] = saved["p0"].expand(saved["s"].shape)
        if group["slice_p"] == 1 and saved["s"].numel() == math.prod(param.shape):
            state.update({name: state[name].reshape(param.shape) for name in _OWN})
        return state
