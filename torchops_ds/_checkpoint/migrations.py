"""Brings what earlier releases have stored up to date. tests/release has a sample of each."""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._rules.muon.roles import ModelReader
from .._state import precision
from .._values import Group
from . import versions

MARKS_OF_A_PICKLE = {"means_false": True}
"""In a pickle without this key, `stochastic_rounding=False` is only what the default once was."""


def upgrade_pickled_groups(pickled: Mapping[str, Any], groups: Sequence[Group]) -> None:
    for group in [] if MARKS_OF_A_PICKLE.keys() <= pickled.keys() else groups:
        group["stochastic_rounding"] = group["stochastic_rounding"] or None


def upgraded_options(saved: Group, ours: Group) -> Group:
    """What a checkpoint of ours means by the options that its format has no mark for."""
    # Torch may have merged our key into the group.
    meant: Group = {} if versions.had_extra_bits(saved) else {"extra_weight_bits": 0}
    rounding = saved.get("stochastic_rounding")
    if rounding is not None and not (rounding or versions.asked_for_nearest(saved)):
        meant["stochastic_rounding"] = None if precision.is_stochastic(ours) else False
    return meant


def alias_first_modules(classes: ModuleType) -> None:
    """Pickles of whole optimizers from the first release look for their classes there."""
    for name in ("_adam", "_lamb", "_lion", "_swapped_adam"):
        sys.modules[f"{classes.__package__}.{name}"] = classes


Layout = list[list[str]]
"""For each group, the names of its parameters."""

_OF_A_ROLE = ("use_muon", "matrices", "row_splits", "param_names")


class _ReaderOfDeaafca(ModelReader):
    """A checkpoint lists a group's parameters by position. Commit deaafca read some models
    otherwise than we do, so to resume its `FusedMuon(model)`, we must know the groups it made."""

    def class_of(self, module: Any) -> type:
        return type(module)

    def unwrapped(self, module: nn.Module) -> nn.Module:
        return module

    def is_depthwise(self, module: Any, weight: torch.Tensor) -> bool:
        return False

    def has_inputs_first(self, experts: Any) -> bool:
        return False

    def is_a_head(self, name: str, module: nn.Module) -> bool:
        return super().is_a_head(name, nn.Identity())


def earlier_layout(model: nn.Module) -> Layout:
    names = {param: name for name, param in model.named_parameters()}
    return [[names[p] for p in group["params"]] for group in _ReaderOfDeaafca(model).groups()]


def regrouped(
    ours: list[Group], names: Mapping[int, str], earlier: Layout, saved: Sequence[Group]
) -> list[Group]:
    """Our groups, or the saved run's if only those fit. `names` go by the parameters' ids."""
    sizes = [len(group["params"]) for group in saved]
    if sizes == [len(group["params"]) for group in ours]:
        return ours
    places = {
        group["param_names"][i] if "param_names" in group else names.get(id(param)): (param, group)
        for group in ours
        for i, param in enumerate(group["params"])
    }
    has_names = all("param_names" in group for group in saved)
    layout = [group["param_names"] for group in saved] if has_names else earlier
    members = [name for each in layout for name in each]
    if [*map(len, layout)] != sizes or 0 in sizes or places.keys() != set(members):
        return ours  # for the load to refuse
    return [
        {key: value for key, value in places[each[0]][1].items() if key not in _OF_A_ROLE}
        | {"params": [places[name][0] for name in each]}
        for each in layout
    ]
