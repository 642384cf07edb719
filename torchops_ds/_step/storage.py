"""Moves an optimizer's state into a store, and between that and a checkpoint or a pickle."""

from pathlib import Path
from typing import Any

import torch

from .. import _shards
from .._checkpoint import load
from .._checkpoint.after_load import AfterLoad
from .._gradients.offload import GradientOffload
from .._rules import options, unfinished
from .._state.entries import arrays_in, state_for
from .._state.specs import format_of
from .._stores.file import FileStore
from .._stores.host import HostStore
from .._stores.memory import Need, Store
from .._tensors import is_trained, lasting_tensors
from .._values import Group
from . import upkeep
from .context import Context


@lasting_tensors()
def move_to(context: Context, directory: Path | None, budget: int, offloads: bool) -> None:
    """To a file in that directory, which takes its space at once, or else to the host."""
    name, params = context.name, context.groups_by_param()
    context.store = (
        HostStore(name, budget)
        if directory is None
        else FileStore(name, directory, budget, offloads)
    )
    context.state = state_for(context.store, context.state)
    upkeep.place_running_scalars(context)
    try:
        if directory is not None:
            context.store.reserve(
                [need for p in filter(is_trained, params) for need in _needs(context, p, params[p])]
            )
        upkeep.adopt_state(context, params)
    except OSError:
        context.store.close()
        raise


def _needs(context: Context, param: torch.Tensor, group: Group) -> list[Need]:
    format = format_of(context.rules.rule_for(group, param).states, group, param.dtype)
    shape = _shards.local(param).shape
    large = (array for array in format.arrays if not array.is_small())
    return [Need(torch.empty(x.shape_beside(shape), device="meta"), x.dtype) for x in large]


def offload_gradients(context: Context) -> None:
    context.gradient_offload = GradientOffload(context.store.budget, context.places)
    upkeep.follow_gradients(context)


def is_in_place(context: Context) -> bool:
    """False if a parameter has been moved to another device than its state's."""
    pairs = ((p, x) for p, state in context.state.items() for x in state.values())
    return context.store.on_host or all(
        x.device == p.device for p, x in pairs if torch.is_tensor(x)
    )


def groups_to_save(context: Context) -> list[Group]:
    """Copies of the groups, with the seeds that the next step will give them."""
    seeds = context.counts.next_seeds(context.groups, context.state)
    return [{**group, "rounding_seed": x} for group, x in zip(context.groups, seeds, strict=True)]


def load_checkpoint(
    optimizer: torch.optim.Optimizer,
    context: Context,
    saved: dict[str, Any],
    groups: list[Group],
    keep_options: bool,
) -> None:
    rules, live = context.rules, context.state
    checkpoint = load.read(
        context.name, saved, rules, groups, live, context.copied_scales, keep_options
    )
    store = context.store.for_load(arrays_in(checkpoint.states.values()), live)
    restored = load.restore(checkpoint, rules, store, live)
    after_load = AfterLoad(checkpoint.states, restored)
    state = state_for(store, {**checkpoint.others, **restored})
    # In one assignment, so that Ctrl-C leaves the old state or the new.
    optimizer.__setstate__({"state": state, "param_groups": checkpoint.groups})
    context.store, context.after_load, context.has_dummy_state = store, after_load, False
    after_load.apply(state)
    context.copied_scales.note_a_load()
    context.counts.after_load(checkpoint.groups, [x["step"] for x in checkpoint.states.values()])
    unfinished.forget(upkeep.step_counts(context))  # a distributed checkpoint is read into them
    upkeep.compact(context)


PICKLED = ("swap", "offload", "offload_gradients", "skipped", "_norm_group")
"""What a pickle has of the context, which itself is made anew."""


def to_pickle(context: Context) -> dict[str, Any]:
    store, groups = context.store, groups_to_save(context)
    pickled: dict[str, Any] = {"skipped": context.reports.skipped_so_far()}
    if (
        options.max_grad_norm(groups[0]) or context.rules.update_all
    ):  # a process group cannot be pickled
        pickled["_norm_group"] = context.norm_group
    if isinstance(store, FileStore):
        pickled["swap"] = store.directory, store.budget, store.offloads
    elif store.offloads:
        pickled["offload"] = store.budget
    if context.gradient_offload is not None:
        pickled["offload_gradients"] = True
    if [g["rounding_seed"] for g in groups] != [g["rounding_seed"] for g in context.groups]:
        pickled["param_groups"] = groups
    if store.on_host:  # a pickle names no class of ours but the optimizer's
        pickled["state"] = state_for(Store(), context.state)
    return pickled
