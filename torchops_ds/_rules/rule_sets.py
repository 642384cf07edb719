"""Which rules each optimizer class has, and how a parameter gets one of them."""

from collections.abc import Sequence
from typing import Any

import torch

from .._checks import BOUND, NON_NEGATIVE, check_number, refuse, switch
from .._codecs.base import Entries
from .._declarations import Kernel
from .._state.specs import StateSpec
from .._values import Group
from .bucket import Controls
from .lamb import LAMB
from .rule import Rule, Update, rule_of_kernel
from .running import Running

_ANY_PARAM = torch.empty(0, device="meta")


class RuleSet:
    """All that a step and a checkpoint know of an optimizer class. Each optimizer has its own."""

    rules: tuple[Rule, ...]
    format_options: tuple[str, ...] = ()
    """Any options, beside those of precision, that decide how a kernel's states are stored."""
    counts_from_first_state = False
    """True where torch's class keeps no step count. Ours then starts with the rule's states."""
    running: tuple[str, ...] = ()
    """The keys of a group's running scalars. See running.py."""
    update_all: Update | None = None
    """Steps all buckets of all places together, if the rule has sums over the whole model."""

    def __init__(self) -> None:
        self.inputs = tuple(dict.fromkeys(each for rule in self.rules for each in rule.inputs))
        by_name = {spec.name: spec for rule in self.rules for spec in rule.states}
        self.states = tuple(by_name.values())
        self.reports = any(rule.reports for rule in self.rules)
        self.has_matrices = any(rule.has_matrices for rule in self.rules)
        has_sums = self.update_all is not None or any(r.kernel.two_passes for r in self.rules)
        self.needs_whole_tensors = self.has_matrices or has_sums

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        return self.rules[0]

    def rule_of_group(self, group: Group) -> Rule:
        """That of a parameter whose shape does not matter."""
        return self.rule_for(group, _ANY_PARAM)

    def kernel_for(self, group: Group) -> Kernel | None:
        """The one that takes the whole step of each parameter of the group, if there is one."""
        rule = self.rule_of_group(group)
        has_stages = rule.update is not None or self.update_all is not None or self.has_matrices
        return None if has_stages else rule.kernel

    def states_for(self, group: Group, param: torch.Tensor) -> list[StateSpec]:
        """Those of all rules. Where two have one name, it is that of the parameter's own rule."""
        own = {spec.name: spec for spec in self.rule_for(group, param).states}
        return [own.get(spec.name, spec) for spec in self.states]

    def first_value(self, group: Group) -> float:
        """The value of every element of a new state."""
        return 0.0

    def check(self, owner: str, group: Group) -> None:
        """Refuse bad values of the options that no rule declares."""

    def check_all(self, owner: str, groups: Sequence[Group]) -> None:
        """Refuse groups that disagree on what must hold for all."""

    def expect_ready(self, owner: str, groups: Sequence[Group]) -> None:
        """Raise if no step may be taken now."""

    def advance(self, running: Running, inputs: list[dict[str, Any]], controls: Controls) -> None:
        """End a step. `inputs` are each group's, as a bucket has them."""

    def check_param(self, owner: str, group: Group, param: torch.Tensor) -> None:
        """Refuse a parameter that the rules cannot train with the group's options."""

    def to_save(self, group: Group) -> Group:
        """The group as a checkpoint has it. `translated` undoes this."""
        return {**group, **{name: float(group[name]) for name in self.running}}

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        """A checkpoint's group, which another class may have written, with our keys."""
        return theirs

    def translated_state(self, saved: Entries, group: Group, param: torch.Tensor) -> Entries:
        """The same for a parameter's state."""
        return saved

    def states_to_load(self, saved: Entries) -> tuple[StateSpec, ...]:
        """Those that a checkpoint's state must have."""
        return self.rules[0].states


class AdamRules(RuleSet):
    rules: tuple[Rule, ...] = rule_of_kernel("adam"), rule_of_kernel("amsgrad")

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        return self.rules[1] if group["amsgrad"] else self.rules[0]

    def check(self, owner: str, group: Group) -> None:
        switch(owner, "amsgrad", group["amsgrad"])


class AdamWRules(AdamRules):
    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        return {**theirs, "decoupled_weight_decay": True}  # as torch's class does on loading


def _in_float32(rule: Rule) -> Rule:
    specs = (StateSpec(each.name, each.never_negative, is_wide=True) for each in rule.states)
    return rule._replace(name=f"{rule.name} in float32", states=tuple(specs))


class AdamW8bitRules(AdamWRules):
    rules = (*AdamRules.rules, *map(_in_float32, AdamRules.rules))
    format_options = ("min_8bit_size",)

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        is_lazy = isinstance(param, torch.nn.UninitializedParameter)
        is_small = not is_lazy and param.numel() < group["min_8bit_size"]
        return self.rules[2 * is_small + bool(group["amsgrad"])]

    def check(self, owner: str, group: Group) -> None:
        super().check(owner, group)
        check_number(owner, "min_8bit_size", group["min_8bit_size"], BOUND)


class LionRules(RuleSet):
    rules = (rule_of_kernel("lion"),)


class LambRules(RuleSet):
    rules = (LAMB,)

    def check(self, owner: str, group: Group) -> None:
        if group["amsgrad"]:
            refuse(owner, "amsgrad", "False (LAMB has no AMSGrad)", group["amsgrad"])


class SgdRules(RuleSet):
    rules = rule_of_kernel("plain_sgd"), rule_of_kernel("sgd")
    counts_from_first_state = True

    def rule_for(self, group: Group, param: torch.Tensor) -> Rule:
        has_momentum = isinstance(group["momentum"], torch.Tensor) or group["momentum"] != 0
        return self.rules[1] if has_momentum else self.rules[0]


class AdagradRules(RuleSet):
    rules = (rule_of_kernel("adagrad"),)

    def first_value(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def check(self, owner: str, group: Group) -> None:
        name = "initial_accumulator_value"
        check_number(owner, name, group[name], NON_NEGATIVE)
