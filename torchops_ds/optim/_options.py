"""The options in `param_groups`, and which values they take."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _checks as checks
from .._checks import dtype_text, number_text, refuse
from . import _encoding, _seeds, _shards
from ._family import Family
from ._values import NEWEST_FORMAT, Group, plain

_SWITCHES = ("set_grad_none", "maximize", "master_weights")

OF_THE_WHOLE_OPTIMIZER = ("cpu_offload", "swap_dir", "buffer_bytes", "keep_options", "norm_group")


def max_grad_norm(group: Group) -> float:
    """0 if clipping is off."""
    return group["max_grad_norm"] or 0.0


def check_number(owner: str, name: str, value: Any, valid: checks.Range) -> None:
    if type(value) is not float:
        value = plain(value)
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or not value.is_floating_point():
            got = f"{dtype_text(value.dtype)} of shape {checks.shape_text(value.shape)}"
            refuse(owner, name, "a number or a one-element float tensor", got)
        if value.is_cpu:  # any other value would have to be waited for
            checks.checked(owner, name, value.item(), valid)
    elif isinstance(value, float | int):
        checks.checked(owner, name, float(value), valid)
    else:
        refuse(owner, name, valid.text, repr(value))


def guard_hyperparameters(owner: str, family: Family, group: Group) -> None:
    """Dynamo turns these comparisons into guards, which leave the numbers free to change."""
    for declared in family.inputs:
        value, valid = declared.read(group), declared.valid
        if declared.kind == "scalar" and isinstance(value, (int, float)):  # noqa: SIM102
            # It takes `value < inf` for granted.
            if not valid.low <= value <= min(valid.high, 1e300):
                refuse(owner, declared.label, valid.text, "another")


def switch(owner: str, name: str, value: Any) -> bool:
    """Not any true value: torch's classes take their betas and decay where ours take switches."""
    if plain(value) not in (True, False):
        refuse(owner, name, "True or False", repr(value))
    return bool(value)


def check_torchs_keywords(owner: str, **keywords: Any) -> None:
    """They choose among torch's implementations. We have one, and it has no derivative."""
    for name, value in keywords.items():
        if value is not None and switch(owner, name, value) and name == "differentiable":
            refuse(owner, name, "False (the step has no derivative)", value)


def check_hyperparameters(owner: str, family: Family, group: Group, ranges: bool = True) -> None:
    """What a schedule may have changed since the last step.

    A schedule that has run out may leave any number behind. That is an error in a step, but not in
    a checkpoint, which is checked without `ranges`.
    """
    _seeds.check(owner, group["rounding_seed"])
    if group["stochastic_rounding"] is not None:
        switch(owner, "stochastic_rounding", group["stochastic_rounding"])
    check_number(
        owner, "max_grad_norm", max_grad_norm(group), checks.BOUND if ranges else checks.ANY
    )
    family.check(owner, group)
    for declared in family.inputs:
        if declared.position == 0:
            pair = group[declared.key]
            pair = pair if type(pair) is tuple else plain(pair)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                refuse(owner, declared.key, "two numbers", repr(pair))
        if declared.kind in ("scalar", "number"):
            value = declared.read(group)
            check_number(owner, declared.label, value, declared.valid if ranges else checks.ANY)
            if ranges and declared.at_most and value > (bound := group[declared.at_most]):
                expected = f"at most {declared.at_most} ({number_text(bound)})"
                refuse(owner, declared.label, expected, number_text(value))


def _comparable(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else value


def take_out_those_of_the_whole(owner: str, group: Group, given: Mapping[str, Any]) -> None:
    """A group may only repeat what the constructor was `given`, as ZeroRedundancyOptimizer's do."""
    found = [name for name in OF_THE_WHOLE_OPTIMIZER if name in group]
    for name in found:
        if name not in given or _comparable(group[name]) != _comparable(given[name]):
            expected = "an argument of the constructor, as it holds for all groups"
            refuse(owner, name, expected, f"a key of one group, with {group[name]!r}")
    for name in found:
        del group[name]


def check_one_clipping_norm(owner: str, groups: Sequence[Group]) -> None:
    first = max_grad_norm(groups[0])
    for group in groups:
        if max_grad_norm(group) != first:
            expected = f"one value for all groups ({first} in the first), as the norm spans them"
            refuse(owner, "max_grad_norm", expected, group["max_grad_norm"])


def check_group(
    owner: str, family: Family, group: Group, params: Sequence[torch.Tensor], ranges: bool = True
) -> None:
    """A normalized group, from the constructor or from a checkpoint."""
    if group["format_version"] > NEWEST_FORMAT:
        expected = f"at most {NEWEST_FORMAT} (upgrade torchops_ds to load this)"
        refuse(owner, "format_version", expected, group["format_version"])
    for name in (*_SWITCHES, *(each.key for each in family.inputs if each.kind == "flag")):
        switch(owner, name, group.get(name, False))
    check_hyperparameters(owner, family, group, ranges)
    _encoding.check_group(owner, group)
    for index, param in enumerate(params):
        if param.requires_grad:
            check_param(owner, family, group, index, param)


def check_param(owner: str, family: Family, group: Group, index: int, param: torch.Tensor) -> None:
    name = f"params[{index}]"
    if param.layout != torch.strided:
        refuse(owner, name, "a dense tensor", str(param.layout).removeprefix("torch."))
    _encoding.check_param(owner, group, name, param)
    needs_whole = max_grad_norm(group) > 0 or family.takes_sums or family.exchanges_shards
    _shards.check_param(owner, name, param, needs_whole)
