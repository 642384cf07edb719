"""What an optimizer keeps beside its groups and its state, and the upkeep of that state."""

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._checkpoint.after_load import AfterLoad
from .._checkpoint.copied_scales import CopiedScales
from .._checks import refuse
from .._gradients.offload import GradientOffload
from .._gradients.places import Places
from .._gradients.used import UsedGradients, is_used
from .._rules import options, unfinished
from .._rules.rule_sets import RuleSet
from .._state import entries, precision, seeds
from .._state.buffers import is_outdated
from .._state.counts import CountWatch
from .._stores.memory import Store
from .._tensors import is_trained, lasting_tensors
from .._values import Group
from .clipping import NormGroup
from .reports import Reports

Chosen = Iterable[tuple[int, Sequence[int]]]
"""The numbers of some groups, each with the indices of some of its parameters."""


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
        self._had_matrices = False
        self._locks: dict[int, Any] = {}
        self.name, self.rules = type(optimizer).__name__, rules
        self.store: Any = Store()
        self.reports = Reports(self.name, rules.reports, skipped)
        self.norm_group: NormGroup | None = None
        self.copied_scales = CopiedScales()
        self.counts = CountWatch()
        self.after_load: AfterLoad | None = None
        self.is_in_backward = self.has_been_in_backward = False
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

    @property
    def defaults(self) -> Group:
        return self._optimizer().defaults

    @property
    def lock(self) -> Any:
        """One for each process: a forked child has no thread to release its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def groups_by_param(self) -> dict[torch.Tensor, Group]:
        return {param: group for group in self.groups for param in group["params"]}

    def trained(self) -> list[tuple[int, list[int]]]:
        return [
            (number, [i for i, param in enumerate(group["params"]) if is_trained(param)])
            for number, group in enumerate(self.groups)
        ]

    def with_gradients(self) -> list[tuple[int, list[int]]]:
        return [
            (
                number,
                [
                    i
                    for i, p in enumerate(group["params"])
                    if p.grad is not None and _is_fresh(p.grad)
                ],
            )
            for number, group in enumerate(self.groups)
        ]

    def expect_whole(self) -> None:
        """Raise if a step has failed halfway."""
        self.store.expect_whole()
        unfinished.expect_none(self.name, self.step_counts())

    def step_counts(self) -> Iterator[torch.Tensor]:
        for state in self.state.values():
            if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                yield state["step"]

    def begin_step(self) -> None:
        """End what a load or a `state_dict` has left open. Doing it twice does no harm."""
        self._expect_no_partitions()
        self.expect_whole()
        self.used_gradients.clear()
        self.follow_gradients()
        self.copied_scales.before_step(self.name, self.state)
        if self.after_load is not None:
            self.after_load.apply(self.state)
            self.after_load = None
        self.counts.before_step(self.groups, self.state, self.store.offloads)
        seeds.choose_missing(self.groups, self.store.offloads)
        if self.rules.reports:  # parameters may have come or gone
            self.reports.fit(self.groups)

    def end_step(self, was_packed: bool = False) -> None:
        self.counts.after_step(self.groups, self.state, was_packed)

    def groups_to_save(self) -> list[Group]:
        """Copies of the groups, with the seeds that the next step will give them."""
        pairs = zip(self.groups, self.counts.next_seeds(self.groups, self.state), strict=True)
        return [{**group, "rounding_seed": seed} for group, seed in pairs]

    def is_state_in_place(self) -> bool:
        """False if a parameter has been moved to another device than its state's."""
        return self.store.on_host or all(
            array.device == param.device
            for param, state in self.state.items()
            for array in state.values()
            if isinstance(array, torch.Tensor)
        )

    def note_matrices(self, groups: Sequence[Group]) -> None:
        """DeepSpeed's ZeRO 3 leaves a parameter empty between its uses, with its shape apart."""
        params = (p for group in groups for p in group["params"] if not is_lazy(p))
        self._had_matrices |= any(len(getattr(p, "ds_shape", p.shape)) >= 2 for p in params)

    def _expect_no_partitions(self) -> None:
        """ZeRO replaces each group's parameters by one flat tensor, with this rank's share."""
        groups = self.groups
        if not self._had_matrices or any(len(group["params"]) > 1 for group in groups):
            return
        params = [param for group in groups for param in group["params"]]
        clips = options.max_grad_norm(groups[0]) and self.norm_group is None
        if params and all(not is_lazy(param) and param.dim() == 1 for param in params):
            got = "flat tensors, as DeepSpeed's ZeRO makes"
            if self.rules.needs_whole_tensors:
                expected = "the matrices that it was built with (to shard them, use fully_shard)"
                refuse(self.name, "param_groups", expected, got)
            if clips:
                expected = "the parameters that it was built with (let DeepSpeed clip instead)"
                refuse(self.name, "param_groups", expected, f"max_grad_norm and {got}")

    def follow_gradients(self) -> None:
        """Offload the gradients of parameters that have been added or unfrozen, too."""
        if self.gradient_offload is not None:
            self.gradient_offload.follow()

    def check_groups(self) -> None:
        options.check_one_clipping_norm(self.name, self.groups)
        for group in self.groups:
            options.check_hyperparameters(self.name, self.rules, group)

    @lasting_tensors()
    def create_state(self, chosen: Chosen, may_draw: bool = True) -> None:
        """Give these parameters the state that they lack, and convert what is outdated."""
        self.store.wait_until_idle()
        self.store.expect_whole()
        rules, members, firsts = self.rules, [], options.first_numbers(self.groups)
        for number, indices in chosen:
            group = self.groups[number]
            precision.check_group(self.name, group)
            for index in indices:
                options.check_param(self.name, rules, group, index, group["params"][index])
                members.append(options.member_of(rules, group, index, firsts[number]))
        how = rules.buffers, rules.counts_from_first_buffer, may_draw
        entries.complete(self.name, self.store, members, self.state, *how)
        if not self.is_in_backward:  # there it would take quadratic time, and the block ends in one
            self.counts.look(self.groups, self.state, has_changed=True)
        self.reports.fit(self.groups)

    def settle_state(self) -> None:
        """Make the state fit the options and the weights as they are, as the next step would."""
        if self.after_load is not None:
            self.after_load.apply(self.state)
        for number, group in enumerate(self.groups):
            precision.check_group(self.name, group)
            outdated = [
                index
                for index, param in enumerate(group["params"])
                if (state := self.state.get(param))
                and is_outdated(
                    state, self.rules.rule_for(group, param).buffers, group, param.dtype
                )
            ]
            if outdated:
                self.create_state([(number, outdated)])

    @lasting_tensors()
    def adopt_state(self, params: Iterable[torch.Tensor]) -> bool:
        """Copy to the store what others have put into `state`. Returns whether there was any."""
        return entries.adopt(self.store, params, self.state, self.rules.buffers)

    def tidy(self, merge: bool = False) -> None:
        """Let the store give back the room of arrays that have left the state."""
        if merge or self.store.is_untidy():
            with lasting_tensors():
                self.store.tidy(entries.arrays_in(self.state.values()), merge)
