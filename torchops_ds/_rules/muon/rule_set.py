"""Which of FusedMuon's parameters get Muon, and which AdamW."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._checks import refuse, switch
from ..._codecs.base import Entries
from ..._declarations import Input
from ..._state.specs import StateSpec
from ..._values import Group
from ..rule import Rule, rule_of_kernel
from ..rule_sets import RuleSet
from .iteration import Iteration
from .neurons import check_beta
from .stages import MUON, NORMUON, rule_of


def wants_muon(group: Group) -> bool:
    """Whether the group's matrices get Muon."""
    wanted = group.get("use_muon")
    return wanted is None or bool(wanted)


def dimensions(param: torch.Tensor) -> int:
    return 1 if torch.nn.parameter.is_lazy(param) else param.dim()


class _FirstBeta(Input):
    """A scheduler that cycles Muon's momentum, and so sets `max_momentum`, cycles AdamW's too."""

    def read(self, group: Mapping[str, Any]) -> Any:
        return group["momentum"] if "max_momentum" in group else group["betas"][0]


def _as_fused_muon_keeps_it(declared: Input) -> Input:
    if declared.name == "beta1":
        return _FirstBeta(*declared)
    if declared.name == "eps":
        return declared._replace(key="adam_eps", label="adam_eps")
    return declared._replace(key="") if declared.kind == "flag" else declared


_ADAM = rule_of_kernel("adam")
ADAMW = _ADAM._replace(inputs=tuple(map(_as_fused_muon_keeps_it, _ADAM.inputs)))


class MuonRules(RuleSet):
    rules = ADAMW, MUON, *NORMUON.values()
    counts_from_first_state = True

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        return rule_of(group) if wants_muon(group) and param.dim() >= 2 else ADAMW

    def check(self, owner: str, group: Group) -> None:
        iteration = Iteration.read(owner, group)
        check_beta(owner, group.get("normuon_beta"))
        switch(owner, "cautious_decay", group.get("cautious_decay", False))
        if group.get("use_muon") is not None:
            switch(owner, "use_muon", group["use_muon"])
        if wants_muon(group) and (iteration.row_splits or iteration.matrices == "transposed"):
            for index, param in enumerate(group.get("params", ())):
                # A checkpoint's group has numbers there.
                if isinstance(param, torch.Tensor) and dimensions(param) >= 2:
                    iteration.expect_fit(owner, f"params[{index}]", param.shape)

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        if "adam_eps" in theirs or "lr" not in theirs:  # ours, or one without options
            return theirs
        is_muons = "ns_steps" in theirs
        gets_muon = {self.rule_for(ours, param) is not ADAMW for param in ours["params"]}
        if not (is_muons or "betas" in theirs) or gets_muon - {is_muons}:
            expected = "a group of Muon's for matrices, or of AdamW's for those that get AdamW"
            refuse(owner, name, expected, f"one with the keys {list(theirs)}")
        if is_muons:
            return theirs
        return {("adam_eps" if key == "eps" else key): value for key, value in theirs.items()}

    def states_to_load(self, saved: Entries) -> tuple[StateSpec, ...]:
        # Not by `use_muon`, which may have changed since a parameter's last step.
        return (MUON if MUON.states[0].all_in(saved) else ADAMW).states
