"""Reads a `state_dict`: ours, torch.optim's, DeepSpeed's, bitsandbytes' or torchao's."""

import copy
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _shards
from .._checks import refuse
from .._declarations import KERNELS
from .._rules import options
from .._rules.rule_sets import RuleSet
from .._state import precision
from .._state.buffers import LOW_BITS, buffers_of
from .._state.codecs import LowBits
from .._state.entries import STEP, NewArrays, State
from .._stores.memory import Store
from .._values import Group
from . import losses, notice, peers, placeholders, versions
from .copied_scales import CopiedScales
from .save import OPTIONAL_IN_TORCH

_KEPT_OPTIONS = (*precision.OPTIONS, "rounding_seed", "max_grad_norm")
_LARGEST_COUNT = torch.finfo(torch.float32).max
_KEYS_OF_ALL_RULES = {
    codec.key
    for kernel in KERNELS.values()
    for buffer in buffers_of(kernel)
    for codec in buffer.codecs.values()
}


class Checkpoint(NamedTuple):
    """A state dict that fits an optimizer. The tensors of its states are still the caller's."""

    groups: list[Group]
    states: dict[torch.Tensor, State]
    """With `step` as a float, and each array as its codec's `from_checkpoint` gave it."""
    others: dict[Any, Any]
    """Entries of the state that belong to no parameter."""


def read(
    owner: str,
    saved: Mapping[str, Any],
    rules: RuleSet,
    groups: list[Group],
    live: Mapping[torch.Tensor, State],
    copies: CopiedScales,
    keep_options: bool,
) -> Checkpoint:
    """Raises if `saved` does not fit these normalized groups, and warns of what it would lose."""
    _check_outline(owner, saved, groups)
    checkpoint = Checkpoint([], {}, dict(saved["state"]))
    copies.expect_filled(owner, checkpoint.others.values())
    lost: list[losses.Loss] = []
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        theirs = rules.translated(owner, f"state_dict['param_groups'][{number}]", theirs, ours)
        group = _merged(theirs, ours, keep_options)
        options.check_group(owner, rules, group, ours["params"], ranges=False)
        states = _take_states(owner, checkpoint.others, group, ours["params"], rules)
        for param, state in states.items():
            placeholders.drop(owner, state, live.get(param, {}), rules.buffers)
            buffers = rules.buffers_for(group, param)
            placeholders.expect_filled(owner, state, live.get(param, {}), theirs, buffers)
        if not keep_options:
            lost += losses.of_options(ours, group)
            lost += losses.of_precision(group, theirs, states, rules)
        lost += losses.of_buffers(group, states, rules)
        for param, state in states.items():
            _keep_given_low_bits(state, live.get(param, {}))
        group.pop("step", None)  # DeepSpeed's; it would mark our checkpoints as theirs
        group.update(params=ours["params"], format_version=versions.FORMAT_VERSION)
        checkpoint.groups.append(group)
        checkpoint.states.update(states)
    strays = [
        key
        for key, state in checkpoint.others.items()
        if isinstance(state, Mapping) and any(buffer.all_in(state) for buffer in rules.buffers)
    ]
    if strays and not checkpoint.states:
        expected = "the keys that the groups list under 'params'"
        refuse(owner, "state_dict['state']", expected, f"moments under {strays[0]!r}")
    if strays:
        lost.append(losses.Loss(losses.UNCLAIMED, reprlib.repr(strays)))
    for message in losses.messages(owner, lost):
        warnings.warn(message, stacklevel=2)
    return checkpoint


def restore(
    checkpoint: Checkpoint, rules: RuleSet, store: Store, live: Mapping[torch.Tensor, State]
) -> dict[torch.Tensor, State]:
    """Copies of the checkpoint's states, each in the codecs that its group calls for."""
    restored, new = {}, NewArrays(store)
    firsts = options.first_numbers(checkpoint.groups)
    for group, first in zip(checkpoint.groups, firsts, strict=False):
        for index, param in enumerate(group["params"]):
            if (saved := checkpoint.states.get(param)) is None:
                continue
            buffers = [each for each in rules.buffers_for(group, param) if each.all_in(saved)]
            member = options.member_of(rules, group, index, first)._replace(buffers=buffers)
            state = restored[param] = {"step": None, **saved}
            now, keeps_arrays = live.get(param, {}), False
            for buffer in (*buffers, LOW_BITS):
                wanted = buffer.codec_for(group, param.dtype)
                for key in buffer.other_keys(wanted):
                    state.pop(key, None)
                kept = wanted and _is_worth_keeping(store, wanted.arrays[0], saved, now)
                if wanted and not (buffer is LOW_BITS and _awaits_a_seed(wanted, saved)):
                    new.add_buffer(state, member, buffer, saved, kept)
                keeps_arrays = keeps_arrays or kept
            if keeps_arrays and now.get("step") == saved["step"]:
                state["step"] = now["step"]
            else:
                new.add(state, param, STEP, saved["step"])
    new.deliver()
    return restored


def _awaits_a_seed(low_bits: LowBits, saved: State) -> bool:
    """Bits that start at random are drawn by the first step, as they were in the saved run."""
    return low_bits.draws and saved["step"] == 0 and not LOW_BITS.all_in(saved)


def _is_worth_keeping(store: Store, array: Any, saved: State, live: State) -> bool:
    """A distributed checkpoint is read into the live arrays. Where room is short, those stay."""
    theirs, ours = saved.get(array.key), live.get(array.key)
    if not (isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor)):
        return False
    is_short = store.on_host or not array.dtype.is_floating_point
    place = store.locate(_shards.local(theirs))
    is_live = place is not None and place == store.locate(_shards.local(ours))
    return is_short and is_live and theirs.dtype == array.dtype


def _check_outline(owner: str, saved: Mapping[str, Any], current: Sequence[Group]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        expected = "an optimizer's, with the keys 'state' and 'param_groups'"
        refuse(owner, "state_dict", expected, reprlib.repr(list(saved)))
    groups = saved["param_groups"]
    if len(groups) != len(current):
        refuse(owner, "state_dict['param_groups']", f"{len(current)} groups", len(groups))
    for number, (theirs, ours) in enumerate(zip(groups, current, strict=True)):
        name = f"state_dict['param_groups'][{number}]"
        versions.expect_known(owner, theirs)
        versions.expect_whole(owner, name, theirs)
        if len(theirs["params"]) != len(ours["params"]):
            refuse(owner, name, f"{len(ours['params'])} parameters", len(theirs["params"]))
        # optimi's have our names for the moments, but store them with the bias taken out.
        if "beta1" in theirs and "betas" not in theirs and "beta1" not in ours:
            expected = "a group of torch's, DeepSpeed's or ours, with 'betas'"
            refuse(owner, name, expected, "one with 'beta1', whose moments may mean something else")


def _merged(theirs: Group, ours: Group, keep_options: bool) -> Group:
    """The saved group, normalized, with the options that it lacks taken from ours."""
    left_out = ("params", *options.OF_THE_WHOLE_OPTIMIZER)
    taken = copy.deepcopy({key: value for key, value in theirs.items() if key not in left_out})
    merged = {**ours, **taken, "params": theirs["params"]}
    if "format_version" in theirs:
        if not versions.had_extra_bits(theirs):  # torch may have merged our key into the group
            merged["extra_weight_bits"] = 0
        rounding = theirs.get("stochastic_rounding")
        if rounding is not None and not (rounding or versions.asked_for_nearest(theirs)):
            merged["stochastic_rounding"] = None if precision.is_stochastic(ours) else False
    for name in _KEPT_OPTIONS if keep_options else ():
        if name != "rounding_seed" or ours[name] is not None:
            merged[name] = ours.get(name, 0)
    if not merged.get("extra_weight_bits"):
        merged.pop("extra_weight_bits", None)
    return options.normalized(merged, {*ours, "extra_weight_bits"} - {"params"})


def _keep_given_low_bits(saved: State, live: State) -> None:
    """A framework resumes after `set_master_weights`. Weights that it loads still win."""
    if not LOW_BITS.all_in(saved) and "step" in live and live["step"] == 0:
        saved.update({codec.key: live[codec.key] for codec in LOW_BITS.all_in(live)})


def _take_states(
    owner: str,
    unclaimed: dict[Any, State],
    group: Group,
    params: Sequence[torch.Tensor],
    rules: RuleSet,
) -> dict[torch.Tensor, State]:
    """Takes the states of a group's parameters out of `unclaimed`, and checks them."""
    states = {}
    # Early DeepSpeed releases counted steps in the group.
    count = 1 if rules.counts_from_first_buffer else group.get("step")
    for key, param in zip(group["params"], params, strict=True):
        as_text = unclaimed.pop(str(key), None)  # JSON and safetensors have no other keys
        if saved := unclaimed.pop(key, as_text):
            where = f"state_dict['state'][{key!r}]"
            state = {
                "step": count,
                **peers.translated(dict(rules.translated_state(saved)), rules.buffers),
            }
            states[param] = _checked_state(owner, where, state, param, rules)

    # DeepSpeed's FusedAdam and FusedLion count only on a group's last parameter. The others stay
    # at 0, or where a checkpoint of ours left them. Only those classes give a group a "step".
    largest = max((state["step"] for state in states.values()), default=0.0)
    names = [] if rules.first_value(group) else [each.name for each in rules.rules[0].buffers]
    for state in states.values():
        has_begun = (state[name].any() for name in names if name in state)
        if "step" in group or (state["step"] == 0 < largest and any(has_begun)):
            state["step"] = largest
    return states


def _checked_state(
    owner: str, where: str, state: State, param: torch.Tensor, rules: RuleSet
) -> State:
    for buffer in rules.buffers:
        value, is_alone = state.get(buffer.name, ()), len(buffer.all_in(state)) == 1
        is_our_mark = buffer.name == OPTIONAL_IN_TORCH and isinstance(value, Mapping)
        # Torch's SGD may keep None for a buffer that has not begun.
        if value is None or (is_our_mark and not is_alone):
            del state[buffer.name]
    placeholders.expect_no_gaps(owner, where, state, rules.buffers)
    needed = rules.buffers_to_load(state)
    foreign = _KEYS_OF_ALL_RULES.difference(*(buffer.keys() for buffer in rules.buffers))
    present = [key for key, value in state.items() if value is not None]
    lacks_some = "step" not in present or not all(buffer.all_in(state) for buffer in needed)
    if lacks_some or foreign.intersection(present):
        names = [buffer.name for buffer in needed or rules.buffers]
        refuse(owner, where, f"the keys {['step', *names]}", present)
    if not 0 <= (count := notice.count_in(state["step"])) <= _LARGEST_COUNT:
        refuse(owner, f"{where}['step']", "a finite number >= 0, in float32", count)
    checked = {**state, "step": count}
    for codec in (codec for each in (*rules.buffers, LOW_BITS) for codec in each.all_in(state)):
        checked.update(codec.from_checkpoint(owner, where, state, param))
    return checked
