"""Lets a run of `FusedMuon(model)` go on in the groups that it was saved with.

A checkpoint lists a group's parameters by position. Commit deaafca read some models otherwise than
we do, so to load what it saved, we must know which groups it made.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._rules.muon.roles import ModelReader
from .._values import Group

Layout = list[list[str]]
"""For each group, the names of its parameters."""

_OF_A_ROLE = ("use_muon", "matrices", "row_splits", "param_names")


class _ReaderOfDeaafca(ModelReader):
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
