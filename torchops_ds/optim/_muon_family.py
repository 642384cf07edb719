"""Which of FusedMuon's parameters get Muon, and which AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._checks import refuse
from .._muon import op as muon
from .._muon.iteration import Iteration
from .._rules import Input, Rule
from ._family import Family
from ._options import switch
from ._values import Group


def wants_muon(group: Group) -> bool:
    """For its matrices."""
    wanted = group.get("use_muon")
    return wanted is None or bool(wanted)


class _FirstBeta(Input):
    """A scheduler that cycles Muon's momentum, and so sets `max_momentum`, cycles AdamW's too."""

    def read(self, group: Mapping[str, Any]) -> Any:
        return group["momentum"] if "max_momentum" in group else group["betas"][0]


class MuonFamily(Family):
    has_counts = False
    exchanges_shards = True

    def __init__(self) -> None:
        super().__init__("adam")
        adam = self.rules[0]
        self.rules = [adam._replace(inputs=tuple(map(self._of_adamw, adam.inputs))), muon.RULE]
        self.inputs = (*self.rules[0].inputs, *muon.RULE.inputs)
        self.states = (*muon.RULE.states, *adam.states)

    @staticmethod
    def _of_adamw(declared: Input) -> Input:
        if declared.name == "beta1":
            return _FirstBeta(*declared)
        if declared.name == "eps":
            return declared._replace(key="adam_eps", label="adam_eps")
        return declared._replace(key="") if declared.kind == "flag" else declared

    def rule_of(self, group: Group, param: torch.Tensor) -> Rule:
        return self.rules[1] if wants_muon(group) and param.dim() >= 2 else self.rules[0]

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        if "adam_eps" in theirs or "lr" not in theirs:  # ours, or one without options
            return theirs
        is_muons, names = "ns_steps" in theirs, {self.rule_of(ours, p).name for p in ours["params"]}
        if not (is_muons or "betas" in theirs) or names - {"muon" if is_muons else "adam"}:
            expected = "a group of Muon's for matrices, or of AdamW's for those that get AdamW"
            refuse(owner, name, expected, f"one with the keys {list(theirs)}")
        if is_muons:
            return theirs
        return {("adam_eps" if key == "eps" else key): value for key, value in theirs.items()}

    def states_to_load(self, present: Sequence[str]) -> tuple[str, ...]:
        # Not by `use_muon`, which may have changed since a parameter's last step.
        return muon.RULE.states if muon.RULE.states[0] in present else self.needed_states

    def split(self, group: Group, indices: list[int]) -> list[tuple[Rule, list[int]]]:
        shares = [
            (rule, [i for i in indices if self.rule_of(group, group["params"][i]).op == rule.op])
            for rule in self.rules
        ]
        return [share for share in shares if share[1]]

    def common_rule(self, groups: list[Group]) -> None:
        return None

    def check(self, owner: str, group: Group) -> None:
        Iteration.read(owner, group)
        if group.get("use_muon") is not None:
            switch(owner, "use_muon", group["use_muon"])
