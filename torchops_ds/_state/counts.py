"""Keeps random bits from repeating when step counts go back.

Note [A seed serves only while the counts rise]
The bits are a hash of the group's seed and the parameter's step count. If a count took a value for
the second time, the same elements would be rounded up again, and the others would never move. So a
group gets another seed whenever one of its counts has been removed, replaced or edited to a lower
value. That seed follows from the old one alone, so replicas agree, and a checkpoint has it.

A load sets counts back too, and must then give the bits that the saved run went on with. So its
seeds stay, unless the same counts have been loaded before, beside other weights.

The host never waits to read a count on a device. There, any edit in place is taken for a setback.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._tensors import PLAIN_TYPES
from .._torch.dispatcher import unintercepted
from .._torch.references import attributes_of
from .._torch.tensors import version
from .._values import Group
from . import precision, seeds

States = Mapping[torch.Tensor, Any]


class CountWatch:
    def __init__(self) -> None:
        self.may_have_advanced = False
        """Whether ops may have advanced the counts, and their versions, since the last look."""
        self._marks = _C.CountMarks()
        self._state_size, self._is_needed = -1, False
        self._marked: list[Any] = []
        """The marks have only ids. If a new parameter got a dead one's, replicas would part."""
        self._set_back: dict[int, Any] = {}
        """By their ids, the parameters whose seeds have yet to change."""
        self._loaded: int | None = None

    def look(self, groups: Sequence[Group], states: States, has_changed: bool = False) -> None:
        """Find what has been set back since the last look. `has_changed` is for new arrays."""
        if has_changed or len(states) != self._state_size:
            self._state_size = len(states)
            self._is_needed = self._is_needed or any(map(_may_draw, groups))
        if not self._is_needed:
            return
        marked, self._marked = self._marked, list(states)
        if doubtful := self._marks.renew(states, not self.may_have_advanced):
            params = {id(param): param for param in marked}
            now = {id(p): each.get("step") for p, each in states.items() if isinstance(each, dict)}
            with unintercepted():
                self._set_back.update(
                    (mark[0], params[mark[0]])
                    for mark in doubtful
                    if self._went_back(now.get(mark[0]), *mark[1:])
                )

    def after_step(self, groups: Sequence[Group], states: States, was_packed: bool) -> None:
        if was_packed and not self.may_have_advanced:  # that leaves the versions alone
            self._marks.read_again()
        else:
            self.may_have_advanced = True
            self.look(groups, states)
            self.may_have_advanced = False
        self._change_seeds(groups)  # for counts that this step has restarted, on any route

    def after_load(self, groups: Sequence[Group], counts: Sequence[float]) -> None:
        """`look` has seen the new state."""
        loaded = hash((*(group["rounding_seed"] for group in groups), *counts))
        earlier = _weights_at_loads(groups) if self._is_needed else {}
        may_repeat = self._set_back or self._loaded is not None or loaded in earlier
        self._loaded = loaded if may_repeat else None
        earlier.setdefault(loaded, [])
        self._set_back, self.may_have_advanced = {}, False

    def next_seeds(self, groups: Sequence[Group], states: States) -> list[seeds.Seed]:
        """Those for the next step. It changes no group, as one rank alone may ask."""
        self.look(groups, states)
        return [seeds.following(group, self._set_back) for group in groups]

    def before_step(self, groups: Sequence[Group], states: States, on_host: bool) -> None:
        self.look(groups, states)
        if self._loaded is not None:
            of_weights = seeds.from_weights(groups, groups, on_host)
            earlier = _weights_at_loads(groups).setdefault(self._loaded, [])
            earlier[:] = earlier or of_weights
            if earlier != of_weights:
                seeds.assign(groups, of_weights)
            self._loaded = None
        self._change_seeds(groups)

    def _change_seeds(self, groups: Sequence[Group]) -> None:
        if self._set_back:
            seeds.assign(groups, [seeds.following(group, self._set_back) for group in groups])
            self._set_back = {}

    def _went_back(self, new: Any, old: torch.Tensor, noted: float, noted_version: int) -> bool:
        is_edited = not old.is_inference() and version(old) != noted_version
        if is_edited and noted != noted and not self.may_have_advanced:
            return True
        if new is old and noted != noted:
            return False
        return _value(new) < max(_value(old), noted if noted == noted else 0)


def _weights_at_loads(groups: Sequence[Group]) -> dict[int, list[seeds.Seed]]:
    """For each state that has been loaded, the weights' digests at its first repeat.

    It goes with a parameter, as a loop may build a new optimizer for each load.
    """
    first = next((param for group in groups for param in group["params"]), None)
    return {} if first is None else vars(attributes_of(first)).setdefault("weights_at_loads", {})


def _value(count: Any) -> float:
    """0 for a count that is missing, or that the step will refuse."""
    is_readable = type(count) in PLAIN_TYPES and count.numel() == 1 and not count.is_meta
    return float(count.detach()) if is_readable else 0.0


def _may_draw(group: Group) -> bool:
    """Whatever its `stochastic_rounding` says now."""
    dtypes = {param.dtype for param in group["params"]}
    return precision.draws({**group, "stochastic_rounding": None}, dtypes)
