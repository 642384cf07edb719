"""Writes a `state_dict`, and reads one: ours, torch.optim's, or DeepSpeed's."""

import copy
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch_internals as internals
from .._checks import dtype_text, refuse, shape_text
from . import _encoding, _handover, _options, _placeholders, _scales, _shards
from ._encoding import LOW_BITS, MASTER, SCALES, codes_in, codes_names, is_stochastic
from ._family import Family
from ._values import FORMAT_VERSION, Group, asked_for_nearest, had_extra_bits, storable

State = dict[str, Any]

_OPTIONAL_IN_TORCH = "momentum_buffer"
"""Torch's SGD and Muon would start it anew beside our codes, without a word. So it is saved as an
empty dict, on which their step fails, and which a distributed checkpoint does not see."""
_LARGEST_COUNT = torch.finfo(torch.float32).max


class Checkpoint(NamedTuple):
    """Checked against an optimizer. The tensors of its states are still the caller's."""

    groups: list[Group]
    states: list[dict[torch.Tensor, State]]
    """Group by group, with `step` as a float and scales as Scales."""
    others: dict[Any, Any]
    """Entries of the state that belong to no parameter."""


def make_storable(optimizer: Any, saved: dict[str, Any]) -> None:
    """The first hook on torch's `state_dict`."""
    saved["param_groups"] = [*map(storable, saved["param_groups"])]
    may_be_cut = internals.is_within_a_distributed_checkpoint()
    is_a_template = may_be_cut and internals.is_within_set_state_dict()
    family = optimizer._family
    for packed, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        if is_a_template:  # torch hands on only the keys that it finds here
            packed.setdefault("extra_weight_bits", 0)
        for key, param in zip(packed["params"], group["params"], strict=True):
            state = saved["state"].get(key, {})
            coded = [name for name in family.states if name + SCALES in state]
            if not coded:
                continue
            saved["state"][key] = state = {**state}
            if may_be_cut or _shards.is_sharded(param):
                state.update(optimizer._lent_scales.lend(param, state, coded))
            if _OPTIONAL_IN_TORCH in coded:
                state[_OPTIONAL_IN_TORCH] = {}


def read(owner: str, saved: Mapping[str, Any], optimizer: Any) -> Checkpoint:
    """Raises if it does not fit, and warns of what loading it would lose."""
    _check_outline(owner, saved, optimizer.param_groups)
    family, keep_options = optimizer._family, optimizer._keep_options
    unclaimed = dict(saved["state"])
    optimizer._lent_scales.expect_filled(owner, unclaimed.values())
    groups, states = [], []
    losses: list[_handover.Loss] = []
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    for number, (theirs, ours) in enumerate(pairs):
        theirs = family.translated(owner, f"state_dict['param_groups'][{number}]", theirs, ours)
        ours = optimizer._normalized(ours)
        group = optimizer._normalized(_merged(theirs, ours, keep_options))
        _options.check_group(owner, family, group, ours["params"], ranges=False)
        found = _group_states(owner, unclaimed, group, ours["params"], family)
        for param, state in found.items():
            _placeholders.drop(owner, state, optimizer.state.get(param, {}), family)
            _placeholders.expect_filled(owner, state, optimizer.state.get(param, {}), theirs)
        if not keep_options:
            losses += _handover.losses(ours, group, found, family.states, theirs)
        losses += _handover.states_that_start_anew(group, found, family)
        for param, state in found.items():
            _keep_given_master(state, optimizer.state.get(param, {}))
        group.pop("step", None)  # DeepSpeed's; it would mark our checkpoints as theirs
        groups.append({**group, "params": ours["params"], "format_version": FORMAT_VERSION})
        states.append(found)
    arrays = {each for name in family.states for each in (name, *codes_names(name))}
    strays = [k for k, v in unclaimed.items() if isinstance(v, Mapping) and arrays & v.keys()]
    if strays and not any(states):
        expected = "the keys that the groups list under 'params'"
        refuse(owner, "state_dict['state']", expected, f"moments under {strays[0]!r}")
    if strays:
        losses.append(_handover.Loss(_handover.UNCLAIMED, reprlib.repr(strays)))
    for message in _handover.messages(owner, losses):
        warnings.warn(message, stacklevel=2)
    return Checkpoint(groups, states, unclaimed)


def _check_outline(owner: str, saved: Mapping[str, Any], current: Sequence[Group]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        expected = "an optimizer's, with the keys 'state' and 'param_groups'"
        refuse(owner, "state_dict", expected, reprlib.repr(list(saved)))
    groups = saved["param_groups"]
    if len(groups) != len(current):
        refuse(owner, "state_dict['param_groups']", f"{len(current)} groups", len(groups))
    for number, (theirs, ours) in enumerate(zip(groups, current, strict=True)):
        name = f"state_dict['param_groups'][{number}]"
        if len(theirs["params"]) != len(ours["params"]):
            refuse(owner, name, f"{len(ours['params'])} parameters", len(theirs["params"]))
        # optimi's have our names for the moments, but store them with the bias taken out.
        if "beta1" in theirs and "betas" not in theirs:
            expected = "a group of torch's, DeepSpeed's or ours, with 'betas'"
            refuse(owner, name, expected, "one with 'beta1', whose moments may mean something else")


def _merged(theirs: Group, ours: Group, keep_options: bool) -> Group:
    """The saved group, with the options that it lacks taken from ours."""
    left_out = ("params", *_options.OF_THE_WHOLE_OPTIMIZER)
    options = copy.deepcopy({key: value for key, value in theirs.items() if key not in left_out})
    merged = {**ours, **options, "params": theirs["params"]}
    if "format_version" in theirs:
        # Torch may have merged our key into the saved group.
        if not had_extra_bits(theirs):
            merged["extra_weight_bits"] = 0
        was_the_default = not (theirs.get("stochastic_rounding") or asked_for_nearest(theirs))
        if was_the_default and theirs.get("stochastic_rounding") is not None:
            merged["stochastic_rounding"] = None if is_stochastic(ours) else False
    for name in _handover.OPTIONS if keep_options else ():
        if name != "rounding_seed" or ours[name] is not None:
            merged[name] = ours.get(name, 0)
    if not merged.get("extra_weight_bits"):
        merged.pop("extra_weight_bits", None)
    return merged


def _keep_given_master(saved: State, live: State) -> None:
    """A framework resumes after `set_master_weights`. Weights that it loads still win."""
    if LOW_BITS.keys().isdisjoint(saved) and "step" in live and live["step"] == 0:
        saved.update({name: live[name] for name in LOW_BITS if name in live})


def _group_states(
    owner: str,
    unclaimed: dict[Any, State],
    group: Group,
    params: Sequence[torch.Tensor],
    family: Family,
) -> dict[torch.Tensor, State]:
    """Takes the states of a group's parameters out of `unclaimed`."""
    states = {}
    for key, param in zip(group["params"], params, strict=True):
        as_text = unclaimed.pop(str(key), None)  # JSON and safetensors have no other keys
        if saved := unclaimed.pop(key, as_text):
            # Early DeepSpeed releases counted steps in the group.
            state = {"step": group.get("step") if family.has_counts else 1, **saved}
            # Torch's SGD may keep None for a state that has not begun.
            state = {k: v for k, v in state.items() if v is not None or k not in family.states}
            where = f"state_dict['state'][{key!r}]"
            if isinstance(state.get(_OPTIONAL_IN_TORCH), Mapping) and codes_in(
                state, _OPTIONAL_IN_TORCH
            ):
                del state[_OPTIONAL_IN_TORCH]
            _check_state(owner, where, state, family)
            arrays = checked_arrays(owner, where, state, param, family)
            states[param] = {**arrays, "step": float(state["step"])}
            for name in (each + SCALES for each in family.states if codes_in(state, each)):
                states[param][name] = _scales.read(
                    owner, f"{where}[{name!r}]", state.get(name), param
                )

    # DeepSpeed's FusedAdam and FusedLion count only on a group's last parameter. The others stay
    # at 0, or where a checkpoint of ours left them. Only those classes give a group a "step".
    largest = max((state["step"] for state in states.values()), default=0.0)
    starts_at_zero = not family.first_value(group)
    for state in states.values():
        begun = (
            state[name].any() for name in family.needed_states if starts_at_zero and name in state
        )
        if "step" in group or (state["step"] == 0 < largest and any(begun)):
            state["step"] = largest
    return states


def _check_state(owner: str, name: str, state: State, family: Family) -> None:
    _placeholders.expect_no_gaps(owner, name, state, family)
    present = [_encoding.state_of(str(key)) for key, value in state.items() if value is not None]
    needed = family.states_to_load(present)
    foreign = _encoding.STATES_OF_ALL_RULES - set(family.states)
    if not {"step", *needed} <= set(present) or foreign & set(present):
        refuse(owner, name, f"the keys {['step', *(needed or family.states)]}", present)
    if not 0 <= float(state["step"]) <= _LARGEST_COUNT:
        refuse(owner, f"{name}['step']", "a finite number >= 0, in float32", float(state["step"]))


def checked_arrays(
    owner: str, name: str, state: State, param: torch.Tensor, family: Family
) -> State:
    """The state, with its arrays sharded like `param`. Raises unless they fit it."""
    dtypes: dict[str, torch.dtype | None] = dict.fromkeys([*family.states, MASTER])
    dtypes.update({each: LOW_BITS[each] for each in _encoding.EXTRAS.values()})
    for each in family.states:
        dtypes[own := _encoding.codes_name(each, family)] = _encoding.code_dtype(each)
        if (found := codes_in(state, each)) not in (None, own):
            refuse(owner, name, f"the key {own!r}", repr(found))
    present = [key for key in dtypes if key in state]
    for key in present:
        check_like(owner, f"{name}[{key!r}]", state[key], param, dtypes[key])
    return {**state, **{key: _shards.split_where_it_is(param, state[key]) for key in present}}


def check_like(
    owner: str, name: str, value: Any, param: torch.Tensor, dtype: torch.dtype | None = None
) -> None:
    """Whether `value` can be copied into the state of `param`. Without `dtype`, any float can."""
    if not isinstance(value, torch.Tensor) or not (
        value.dtype == dtype if dtype else value.is_floating_point()
    ):
        expected = f"a tensor of {dtype_text(dtype) if dtype else 'floats'}"
        refuse(owner, name, expected, getattr(value, "dtype", type(value).__name__))
    if value.shape != param.shape:
        expected = f"shape {shape_text(param.shape)} (like its parameter)"
        refuse(owner, name, expected, shape_text(value.shape))
    if _shards.is_sharded(value) and not _shards.is_sharded(param):
        refuse(owner, name, "a plain tensor (like its parameter)", "a DTensor")
