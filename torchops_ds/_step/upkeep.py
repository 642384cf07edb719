"""Keeps `optimizer.state` fit for the next step: makes it, converts it, and moves it."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.nn.parameter import is_lazy

from .._rules import options, running, unfinished
from .._state import entries, precision, seeds
from .._state.specs import StateSpec, format_of
from .._tensors import HOST, lasting_tensors
from .._torch.callers import is_within_distributed_checkpoint
from .._torch.dispatcher import unintercepted
from .._values import Group
from .context import Context, Share


def step_counts(context: Context) -> Iterator[torch.Tensor]:
    for state in context.state.values():
        if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
            yield state["step"]


def expect_whole(context: Context) -> None:
    """Raise if a step has failed halfway."""
    context.store.expect_whole()
    unfinished.expect_none(context.name, step_counts(context))


def begin_step(context: Context) -> None:
    """End what a load or a `state_dict` has left open. Doing it twice does no harm."""
    groups, state = context.groups, context.state
    if context.had_matrices:
        clips = bool(options.max_grad_norm(groups[0])) and context.norm_group is None
        options.expect_no_partitions(context.name, context.rules, groups, clips)
    context.rules.expect_ready(context.name, groups)
    expect_whole(context)
    context.used_gradients.clear()
    follow_gradients(context)
    end_loading(context)
    if context.has_dummy_state and not is_within_distributed_checkpoint():
        restart_from_weights(context, context.groups_by_param(), whatever_the_count=True)
        context.has_dummy_state = False
    place_running_scalars(context)
    context.counts.before_step(groups, state, context.store.offloads)
    seeds.choose_missing(groups, context.store.offloads)
    if context.rules.reports:  # parameters may have come or gone
        context.reports.fit(groups)


def end_loading(context: Context) -> None:
    """Before the weights move."""
    context.copied_scales.before_step(context.name, context.state)
    if context.after_load is not None:
        context.after_load.apply(context.state)
        context.after_load = None


def place_running_scalars(context: Context) -> None:
    if context.rules.running:
        devices = (param.device for group in context.groups for param in group["params"])
        device = HOST if context.store.offloads else next(devices, HOST)
        context.was_captured |= device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        with lasting_tensors(), unintercepted():
            running.place(
                context.groups, context.rules.running, HOST if device.type == "meta" else device
            )


def end_step(context: Context, was_packed: bool = False) -> None:
    context.counts.after_step(context.groups, context.state, was_packed)


def note_groups(context: Context, groups: Sequence[Group]) -> None:
    """After they have been added or loaded."""
    # DeepSpeed's ZeRO 3 leaves a parameter empty between its uses, with its shape apart.
    params = (p for group in groups for p in group["params"] if not is_lazy(p))
    context.had_matrices |= any(len(getattr(p, "ds_shape", p.shape)) >= 2 for p in params)
    context.reports.fit(context.groups)
    place_running_scalars(context)
    follow_gradients(context)


def follow_gradients(context: Context) -> None:
    """Offload the gradients of parameters that have been added, swapped or unfrozen, too."""
    if context.gradient_offload is not None:
        context.gradient_offload.follow()


@lasting_tensors()
def create_state(context: Context, shares: Iterable[Share], may_draw: bool = True) -> None:
    """Give these parameters the state that they lack, and convert what is outdated."""
    context.store.wait_until_idle()
    context.store.expect_whole()
    name, rules, requests = context.name, context.rules, []
    for number, first, indices in shares:
        precision.check_group(name, group := context.groups[number])
        for index in indices:
            options.check_param(name, rules, group, index, group["params"][index])
            requests.append(options.request_for(rules, group, index, first))
    if not any(context.state.values()):
        starts = any(spec.starts_as_weight for spec in rules.states)
        context.has_dummy_state = starts and is_within_distributed_checkpoint()
    how = rules.states, rules.counts_from_first_state, may_draw
    entries.complete(name, context.store, requests, context.state, *how)
    if not context.is_in_backward:  # there it would take quadratic time, and the block ends in one
        context.counts.look(context.groups, context.state, has_changed=True)
    context.reports.fit(context.groups)


@lasting_tensors()
def restart_from_weights(
    context: Context, params: Iterable[torch.Tensor], whatever_the_count: bool = False
) -> None:
    """For weights that have been set before their first step."""
    groups = context.groups_by_param()
    for param in params:
        state = context.state.get(param)
        for spec in context.rules.rule_for(groups[param], param).states if state else ():
            if spec.starts_as_weight and (whatever_the_count or state["step"] == 0):
                entries.start_as_weight(state, param, spec.codec_for(groups[param], param.dtype))


def settle_state(context: Context) -> None:
    """Make the state fit the options and the weights as they are, as the next step would."""
    expect_whole(context)
    if context.after_load is not None:
        context.after_load.apply(context.state)
    for group in context.groups:
        precision.check_group(context.name, group)
    groups = context.groups_by_param()

    def is_outdated(param: torch.Tensor) -> bool:
        if not (state := context.state.get(param)):
            return False
        specs = context.rules.rule_for(groups[param], param).states
        return format_of(specs, groups[param], param.dtype).is_outdated(state)

    if outdated := [share for share in context.those(is_outdated) if share.indices]:
        create_state(context, outdated)


@lasting_tensors()
def adopt_state(context: Context, params: Iterable[torch.Tensor]) -> bool:
    """Copy to the store what others have put into `state`. Returns whether there was any."""
    groups = functools.cache(context.groups_by_param)  # the usual step never asks

    def specs_of(param: torch.Tensor) -> list[StateSpec]:
        return context.rules.states_for(groups()[param], param)

    return entries.adopt(context.store, params, context.state, specs_of)


def compact(context: Context) -> None:
    """Let the store give back the room of arrays that have left the state."""
    if context.store.needs_compacting():
        with lasting_tensors():
            context.store.compact(entries.arrays_in(context.state.values()))
