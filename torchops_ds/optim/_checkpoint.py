"""Writes a `state_dict`, and reads one: ours, torch.optim's, or DeepSpeed's."""

import copy
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch_internals as internals
from .._checks import dtype_text, refuse, shape_text
from .._rules import RULES
from . import _encoding, _handover, _options, _scales, _shards
from ._encoding import LOW_BITS, SCALES, codes_in, codes_names
from ._family import Family
from ._values import FORMAT_VERSION, Group, normalized, storable

State = dict[str, Any]

_STATES_OF_ALL_RULES = {name for rule in RULES.values() for name in rule.states}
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
    names = [name + SCALES for name in optimizer._family.states]
    for packed, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, param in zip(packed["params"], group["params"], strict=True):
            state = saved["state"].get(key, {})
            found = [name for name in names if name in state]
            if found and (may_be_cut or _shards.is_sharded(param)):
                tables = {name: _scales.spread(state[name], param) for name in found}
                saved["state"][key] = {**state, **tables}
                optimizer._lent_scales.add(tables.values())


def read(
    owner: str,
    saved: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    family: Family,
    keep_options: bool,
) -> Checkpoint:
    """Raises if it does not fit, and warns of what loading it would lose."""
    _check_outline(owner, saved, optimizer.param_groups)
    unclaimed = dict(saved["state"])
    groups, states = [], []
    losses: list[_handover.Loss] = []
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    for number, (theirs, ours) in enumerate(pairs):
        theirs = family.translated(owner, f"state_dict['param_groups'][{number}]", theirs, ours)
        ours = normalized(ours, optimizer.defaults)
        group = normalized(_merged(theirs, ours, keep_options), optimizer.defaults)
        _options.check_group(owner, family, group, ours["params"], ranges=False)
        found = _group_states(owner, unclaimed, group, ours["params"], family)
        for param, state in found.items():
            _drop_placeholders(owner, state, optimizer.state.get(param, {}), family)
        if not keep_options:
            losses += _handover.losses(ours, group, found, family.states, theirs)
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
    options = copy.deepcopy({key: value for key, value in theirs.items() if key != "params"})
    merged = {**ours, **options, "params": theirs["params"]}
    # Format 1 has none, though torch may have merged ours into the saved group.
    if theirs.get("format_version") == FORMAT_VERSION and theirs.get("extra_weight_bits") != 0:
        merged.pop("extra_weight_bits", None)
    for name in _handover.OPTIONS if keep_options else ():
        merged.pop(name, None)
        merged.update({name: ours[name]} if name in ours else {})
    return merged


def _drop_placeholders(owner: str, saved: State, live: State, family: Family) -> None:
    """With `full_state_dict`, torch adds our own arrays to a checkpoint in another encoding."""
    for encodings in [*((name, *codes_names(name)) for name in family.states), LOW_BITS]:
        found = [name for name in encodings if name in saved]
        if len(found) < 2:
            continue
        if internals.is_loading_a_broadcast():  # the other ranks have got nothing
            expected = "this optimizer's encoding with broadcast_from_rank0 (convert without it)"
            refuse(owner, "state_dict", expected, next(n for n in found if n not in live))
        for name in found:
            if name in live:
                del saved[name]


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
            _check_state(owner, where, state, param, family)
            states[param] = {**state, "step": float(state["step"])}
            for name in state.keys() & _encoding.names_of(family.states):
                states[param][name] = _shards.split_where_it_is(param, state[name])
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


def _check_state(owner: str, name: str, state: State, param: torch.Tensor, family: Family) -> None:
    present = [_encoding.state_of(str(key)) for key, value in state.items() if value is not None]
    needed = family.states_to_load(present)
    foreign = _STATES_OF_ALL_RULES - set(family.states)
    if not {"step", *needed} <= set(present) or foreign & set(present):
        refuse(owner, name, f"the keys {['step', *(needed or family.states)]}", present)
    if not 0 <= float(state["step"]) <= _LARGEST_COUNT:
        refuse(owner, f"{name}['step']", "a finite number >= 0, in float32", float(state["step"]))
    integers = {
        key: _encoding.code_dtype(each) for each in family.states for key in codes_names(each)
    }
    integers.update({each: LOW_BITS[each] for each in _encoding.EXTRAS.values()})
    for key in _encoding.names_of(family.states):
        if key in state:
            check_like(owner, f"{name}[{key!r}]", state[key], param, integers.get(key))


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
