"""What an optimizer keeps beside its groups and its state."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._checkpoint.after_load import AfterLoad
from .._checkpoint.copied_scales import CopiedScales
from .._gradients.offload import GradientOffload
from .._gradients.places import Places
from .._gradients.used import UsedGradients, is_used
from .._library import KernelKinds
from .._rules import options
from .._rules.rule_sets import RuleSet
from .._rules.running import Running
from .._state.counts import CountWatch
from .._stores.memory import Store
from .._tensors import is_trained
from .._torch.dispatcher import is_traced
from .._values import Group
from .clipping import NormGroup
from .reports import Reports


class Share(NamedTuple):
    """Some of a group's parameters."""

    group_number: int
    first_number: int
    """How many parameters the earlier groups have."""
    indices: list[int]


def _is_fresh(grad: torch.Tensor) -> bool:
    """Another optimizer's step inside backward may have used it."""
    return torch.compiler.is_compiling() or not is_used(grad)


def _groups_of(reference: "weakref.ref[Context]") -> list[Group]:
    context = reference()
    return [] if context is None else context.groups


class Context:
    def __init__(self, optimizer: torch.optim.Optimizer, rules: RuleSet, skipped: int = 0) -> None:
        # Weak, so that an optimizer's memory is freed as soon as its user drops it.
        self._optimizer: Any = weakref.ref(optimizer)
        self.had_matrices = False
        self.has_dummy_state = False
        """Whether a distributed checkpoint has made the state, maybe before the weights came."""
        self.was_captured = False
        """Whether a CUDA graph may hold the addresses of the running scalars."""
        self._locks: dict[int, threading.RLock] = {}
        self.name, self.rules = type(optimizer).__name__, rules
        self.store: Any = Store()
        self.kinds = KernelKinds()
        self.reports = Reports(self.name, rules.reports, skipped)
        self.norm_group: NormGroup | None = None
        self.copied_scales = CopiedScales()
        self.counts = CountWatch()
        self.after_load: AfterLoad | None = None
        self.is_in_backward = self.has_stepped_in_backward = False
        self.places = Places(functools.partial(_groups_of, weakref.ref(self)))
        self.used_gradients = UsedGradients(f"{self.name}.step_in_backward", self.places)
        self.gradient_offload: GradientOffload | None = None

    def belong_to(self, optimizer: torch.optim.Optimizer) -> None:
        """A wrapper may have taken the optimizer's attributes, and with them this object."""
        if self._optimizer() is not optimizer:
            self._optimizer = weakref.ref(optimizer)

    @property
    def groups(self) -> list[Group]:
        return getattr(self._optimizer(), "param_groups", [])

    @property
    def state(self) -> Any:
        return self._optimizer().state

    @state.setter
    def state(self, state: Any) -> None:
        self._optimizer().state = state

    @property
    def defaults(self) -> Group:
        return self._optimizer().defaults

    @property
    def lock(self) -> "threading.RLock":
        """One for each process: a forked child has no thread to release its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def groups_by_param(self) -> dict[torch.Tensor, Group]:
        return {param: group for group in self.groups for param in group["params"]}

    def params_in(self, shares: Sequence[Share]) -> list[torch.Tensor]:
        groups = self.groups
        return [groups[number]["params"][i] for number, _, indices in shares for i in indices]

    def shares_of(self, indices: Iterable[Iterable[int]]) -> list[Share]:
        """From some indices for each group."""
        firsts = options.first_numbers(self.groups)
        return [Share(number, firsts[number], [*some]) for number, some in enumerate(indices)]

    def those(self, is_wanted: Callable[[torch.Tensor], bool]) -> list[Share]:
        every = [enumerate(group["params"]) for group in self.groups]
        return self.shares_of([[i for i, param in each if is_wanted(param)] for each in every])

    def trained(self) -> list[Share]:
        return self.those(is_trained)

    def with_gradients(self) -> list[Share]:
        every = [enumerate([param.grad for param in group["params"]]) for group in self.groups]
        return self.shares_of(
            [[i for i, x in each if x is not None and _is_fresh(x)] for each in every]
        )

    def running(self) -> Running | None:
        if not self.rules.running:
            return None
        summed = None if self.norm_group is None else self.norm_group.sum
        return Running(self.groups, self.was_captured or is_traced(), summed)

    def check_groups(self) -> None:
        options.check_one_clipping_norm(self.name, self.groups)
        for group in self.groups:
            options.check_hyperparameters(self.name, self.rules, group)
        self.rules.check_all(self.name, self.groups)
