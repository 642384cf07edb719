"""Reads a `state_dict`: ours, torch.optim's, DeepSpeed's, bitsandbytes' or torchao's."""

import copy
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _shards
from .._checks import refuse
from .._codecs import LowBits
from .._declarations import KERNELS
from .._rules import options
from .._rules.rule_sets import RuleSet
from .._state import precision
from .._state.entries import STEP, NewArrays, State
from .._state.specs import LOW_BITS, specs_of
from .._stores.memory import Store
from .._values import Group
from . import load_warnings, migrations, notice, peers, placeholders, versions
from .copied_scales import CopiedScales
from .save import OPTIONAL_IN_TORCH

_KEPT_OPTIONS = (*precision.OPTIONS, "rounding_seed", "max_grad_norm")
_LARGEST_COUNT = torch.finfo(torch.float32).max
_KEYS_OF_ALL_RULES = {
    codec.key
    for kernel in KERNELS.values()
    for spec in specs_of(kernel)
    for codec in spec.codecs.values()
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
    lost: list[load_warnings.Loss] = []
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        theirs = rules.translated(owner, f"state_dict['param_groups'][{number}]", theirs, ours)
        group = _merged(theirs, ours, keep_options)
        options.check_group(owner, rules, group, ours["params"], ranges=False)
        states = _take_states(owner, checkpoint.others, group, ours["params"], rules)
        for param, state in states.items():
            placeholders.drop(owner, state, live.get(param, {}), rules.states)
            specs = rules.states_for(group, param)
            placeholders.expect_filled(owner, state, live.get(param, {}), theirs, specs)
        if not keep_options:
            lost += load_warnings.of_options(ours, group)
            lost += load_warnings.of_precision(group, theirs, states, rules)
        lost += load_warnings.of_states(group, states, rules)
        for param, state in states.items():
            _keep_given_low_bits(state, live.get(param, {}))
        group.pop("step", None)  # DeepSpeed's; it would mark our checkpoints as theirs
        group.update(params=ours["params"], format_version=versions.FORMAT_VERSION)
        checkpoint.groups.append(group)
        checkpoint.states.update(states)
    rules.check_all(owner, checkpoint.groups)
    strays = [
        key
        for key, state in checkpoint.others.items()
        if isinstance(state, Mapping) and any(spec.all_in(state) for spec in rules.states)
    ]
    if strays and not checkpoint.states:
        expected = "the keys that the groups list under 'params'"
        refuse(owner, "state_dict['state']", expected, f"moments under {strays[0]!r}")
    if strays:
        lost.append(load_warnings.Loss(load_warnings.UNCLAIMED, reprlib.repr(strays)))
    for message in load_warnings.messages(owner, lost):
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
            specs = [each for each in rules.states_for(group, param) if each.all_in(saved)]
            request = options.request_for(rules, group, index, first)._replace(states=specs)
            state = restored[param] = {"step": None, **saved}
            now, keeps_arrays = live.get(param, {}), False
            for spec in (*specs, LOW_BITS):
                wanted = spec.codec_for(group, param.dtype)
                for key in spec.other_keys(wanted):
                    state.pop(key, None)
                kept = wanted and _is_worth_keeping(store, wanted.arrays[0], saved, now)
                if wanted and not (spec is LOW_BITS and _awaits_a_seed(wanted, saved)):
                    new.add_state(state, request, spec, saved, kept)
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
    left_out = ("params", *options.OPTIMIZER_LEVEL)
    taken = copy.deepcopy({key: value for key, value in theirs.items() if key not in left_out})
    merged = {**ours, **taken, "params": theirs["params"]}
    if "format_version" in theirs:
        merged.update(migrations.upgraded_options(theirs, ours))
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
    count = 1 if rules.counts_from_first_state else group.get("step")
    for key, param in zip(group["params"], params, strict=True):
        as_text = unclaimed.pop(str(key), None)  # JSON and safetensors have no other keys
        if saved := unclaimed.pop(key, as_text):
            where = f"state_dict['state'][{key!r}]"
            state = {
                "step": count,
                **peers.translated(dict(rules.translated_state(saved, group, param)), rules.states),
            }
            states[param] = _checked_state(owner, where, state, group, param, rules)

    # DeepSpeed's FusedAdam and FusedLion count only on a group's last parameter. The others stay
    # at 0, or where a checkpoint of ours left them. Only those classes give a group a "step".
    largest = max((state["step"] for state in states.values()), default=0.0)
    names = [] if rules.first_value(group) else [each.name for each in rules.rules[0].states]
    for state in states.values():
        has_begun = (state[name].any() for name in names if name in state)
        if "step" in group or (state["step"] == 0 < largest and any(has_begun)):
            state["step"] = largest
    return states


def _checked_state(
    owner: str, where: str, state: State, group: Group, param: torch.Tensor, rules: RuleSet
) -> State:
    for spec in rules.states:
        value, is_alone = state.get(spec.name, ()), len(spec.all_in(state)) == 1
        is_our_mark = spec.name == OPTIONAL_IN_TORCH and isinstance(value, Mapping)
        # Torch's SGD may keep None for a state that has not begun.
        if value is None or (is_our_mark and not is_alone):
            del state[spec.name]
    placeholders.expect_no_gaps(owner, where, state, rules.states)
    needed = rules.states_to_load(state)
    foreign = _KEYS_OF_ALL_RULES.difference(*(spec.keys for spec in rules.states))
    present = [key for key, value in state.items() if value is not None]
    lacks_some = "step" not in present or not all(spec.all_in(state) for spec in needed)
    if lacks_some or foreign.intersection(present):
        names = [spec.name for spec in needed or rules.states]
        refuse(owner, where, f"the keys {['step', *names]}", present)
    if not 0 <= (count := notice.count_in(state["step"])) <= _LARGEST_COUNT:
        refuse(owner, f"{where}['step']", "a finite number >= 0, in float32", count)
    checked = {**state, "step": count}
    specs = rules.states_for(group, param)
    for codec in (codec for each in (*specs, LOW_BITS) for codec in each.all_in(state)):
        checked.update(codec.from_checkpoint(owner, where, state, param))
    return checked
