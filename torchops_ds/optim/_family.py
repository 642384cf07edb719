"""All that the driver knows of an optimizer class."""

from collections.abc import Sequence

import torch

from .._rules import RULES, Rule
from ._values import Group


class Family:
    """The rules among which a class's groups choose. The last has every input and state."""

    has_counts = True
    """False if torch's class keeps none. A count then starts with the rule's first state."""
    exchanges_shards = False
    """If so, a graph does not see into the step of DTensors."""

    def __init__(self, *names: str) -> None:
        self.rules = [RULES[name] for name in names]
        self.inputs, self.states = self.rules[-1].inputs, self.rules[-1].states
        self.needed_states = self.rules[0].states
        self.takes_sums = self.rules[-1].measure_op is not None

    def has_fine_codes(self, state: str) -> bool:
        return any([rule.fine_codes and state in rule.states for rule in self.rules])

    def rule_of(self, group: Group, param: torch.Tensor) -> Rule:
        return self.rule_of_group(group)

    def rule_of_group(self, group: Group) -> Rule:
        return self.rules[0]

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        """A checkpoint's group, which another class may have written, in our words."""
        return theirs

    def states_to_load(self, present: Sequence[str]) -> tuple[str, ...]:
        """Those that a checkpoint's state must have, beside these."""
        return self.needed_states

    def split(self, group: Group, indices: list[int]) -> list[tuple[Rule, list[int]]]:
        """Sort the indices of a group's parameters by rule."""
        return [(self.rule_of_group(group), indices)]

    def common_rule(self, groups: list[Group]) -> Rule | None:
        """None if the parameters differ."""
        rule = self.rule_of_group(groups[0])
        alike = len(self.rules) == 1 or all([self.rule_of_group(each) is rule for each in groups])
        return rule if alike else None

    def first_value(self, group: Group) -> float:
        """Of every element of a new state."""
        return 0.0

    def check(self, owner: str, group: Group) -> None:
        """Refuse options that no rule declares."""
