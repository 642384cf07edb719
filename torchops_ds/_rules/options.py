"""The options in `param_groups`, and which values they take."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._checks import ANY, BOUND, check_number, number_text, refuse, switch
from .._state import precision, seeds
from .._state.entries import StateRequest
from .._torch.tensors import is_flattened_by_fsdp1
from .._values import Group, plain
from .rule_sets import RuleSet

BUFFER_BYTES = 128 << 20

OPTIMIZER_LEVEL = (
    "cpu_offload",
    "swap_dir",
    "buffer_bytes",
    "keep_options",
    "norm_group",
    "offload_gradients",
)


def max_grad_norm(group: Group) -> float:
    """0 if clipping is off."""
    return group["max_grad_norm"] or 0.0


def first_numbers(groups: Sequence[Group]) -> list[int]:
    """For each group, how many parameters the earlier ones have."""
    return [0, *itertools.accumulate([len(group["params"]) for group in groups])]


def request_for(rules: RuleSet, group: Group, index: int, first_number: int) -> StateRequest:
    param = group["params"][index]
    sequence = seeds.sequence_of(group["rounding_seed"], index, first_number + index)
    return StateRequest(
        param, group, rules.rule_for(group, param).states, sequence, rules.first_value(group)
    )


def normalized(group: Group, names: Iterable[str]) -> Group:
    """A copy with these entries in Python's own types. Any others are the user's own."""
    options = {**group, **{name: plain(group[name]) for name in names if name in group}}
    options["state_dtype"] = precision.named_dtype(options["state_dtype"])
    if options["max_grad_norm"] is None:
        options["max_grad_norm"] = 0.0
    if isinstance(options.get("betas"), torch.Tensor) and options["betas"].dim() == 1:
        options["betas"] = options["betas"].unbind()
    return options


def check_hyperparameters(owner: str, rules: RuleSet, group: Group, ranges: bool = True) -> None:
    """Check what may have changed since the last step.

    A schedule that has run out may leave any number behind. That is an error in a step, but not in
    a checkpoint, which is checked without `ranges`.
    """
    seeds.check(owner, group["rounding_seed"])
    precision.check_group(owner, group)
    check_number(owner, "max_grad_norm", max_grad_norm(group), BOUND if ranges else ANY)
    rules.check(owner, group)
    for declared in rules.inputs:
        if declared.position == 0:
            pair = group[declared.key]
            pair = pair if type(pair) is tuple else plain(pair)
            length = 1 + max(x.position or 0 for x in rules.inputs if x.key == declared.key)
            if not isinstance(pair, tuple | list) or len(pair) != length:
                expected = "two numbers" if length == 2 else f"{length} numbers"
                refuse(owner, declared.key, expected, repr(pair))
        if declared.kind in ("scalar", "number"):
            value = declared.read(group)
            check_number(owner, declared.label, value, declared.valid if ranges else ANY)
            if ranges and declared.at_most and value > (bound := group[declared.at_most]):
                expected = f"at most {declared.at_most} ({number_text(bound)})"
                refuse(owner, declared.label, expected, number_text(value))


def _comparable(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else value


def pop_optimizer_level_options(owner: str, group: Group, given: Mapping[str, Any]) -> None:
    """A group may only repeat what the constructor was `given`, as a sharding wrapper's do."""
    found = [name for name in OPTIMIZER_LEVEL if name in group]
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
    owner: str, rules: RuleSet, group: Group, params: Sequence[torch.Tensor], ranges: bool = True
) -> None:
    """Check a normalized group, from the constructor or from a checkpoint."""
    flags = [each.key for each in rules.inputs if each.kind == "flag"]
    for name in ("set_grad_none", "maximize", *flags):
        switch(owner, name, group.get(name, False))
    check_hyperparameters(owner, rules, group, ranges)
    for index, param in enumerate(params):
        if param.requires_grad:
            check_param(owner, rules, group, index, param)


def check_param(owner: str, rules: RuleSet, group: Group, index: int, param: torch.Tensor) -> None:
    name, placements = f"params[{index}]", getattr(param, "placements", ())
    if param.layout != torch.strided:
        refuse(owner, name, "a dense tensor", str(param.layout).removeprefix("torch."))
    precision.check_param(owner, group, name, param)
    rules.check_param(owner, group, param)
    if any(placement.is_partial() for placement in placements):
        refuse(owner, name, "a sharded or replicated DTensor", f"placements {placements}")
    needs_whole = max_grad_norm(group) > 0 or rules.needs_whole_tensors
    if needs_whole and is_flattened_by_fsdp1(param):
        expected = "a whole tensor or a DTensor, for its norm or shape (use fully_shard)"
        refuse(owner, name, expected, "a parameter of FullyShardedDataParallel")


def expect_no_partitions(owner: str, rules: RuleSet, groups: Sequence[Group], clips: bool) -> None:
    """DeepSpeed's ZeRO replaces each group's matrices by one flat tensor of this rank's share."""
    if any(len(group["params"]) > 1 for group in groups):
        return
    params = [param for group in groups for param in group["params"]]
    if params and all(not is_lazy(param) and param.dim() == 1 for param in params):
        got = "flat tensors, as DeepSpeed's ZeRO makes"
        if rules.needs_whole_tensors:
            expected = "the matrices that it was built with (to shard them, use fully_shard)"
            refuse(owner, "param_groups", expected, got)
        if clips:
            expected = "the parameters that it was built with (let DeepSpeed clip instead)"
            refuse(owner, "param_groups", expected, f"max_grad_norm and {got}")
