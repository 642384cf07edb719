"""Makes a rule of what a subclass of `ElementwiseOptimizer` declares, and tries it out."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._checks import FINITE, dtype_text, is_number, refuse
from .._declarations import KERNELS, Input
from .._state.specs import LOW_BITS, StateSpec
from .._tensors import is_trained
from .._values import Group, plain
from . import trial
from .elementwise import Update, keywords_of, update_buckets
from .rule import Rule
from .rule_sets import RuleSet

# Its checks are those of a parameter, its gradient and its low bits.
_KERNEL = KERNELS["plain_sgd"]


class _Item(Input):
    """A number in a tuple. `preset` is its index."""

    def read(self, group: Mapping[str, Any]) -> Any:
        return group[self.key][int(self.preset)]


def _inputs_for(name: str, default: Any) -> Iterator[Input]:
    if is_number(default):
        known = [each for each in _KERNEL.inputs if each.name == name]
        yield known[0] if known else Input(name, "scalar", FINITE, 0, name, name, None, None)
    elif isinstance(default, tuple | list) and default and all(map(is_number, default)):
        for index, label in enumerate(f"{name}[{index}]" for index in range(len(default))):
            yield _Item(label, "scalar", FINITE, index, label, name, None, None)
    else:
        yield Input.verbatim(name)


class _UserRules(RuleSet):
    update: Update
    declared: tuple[Input, ...]
    _hold_weights: frozenset[str] = frozenset()

    def check(self, owner: str, group: Group) -> None:
        lengths = {each.key: int(each.preset) + 1 for each in self.declared if type(each) is _Item}
        for key, length in lengths.items():
            if not isinstance(plain(group[key]), tuple | list) or len(group[key]) != length:
                refuse(owner, key, f"{length} numbers", repr(group[key]))

    def check_param(self, owner: str, group: Group, param: torch.Tensor) -> None:
        # A weight without low bits loses nothing in a state of its own dtype.
        exact = {torch.float32, torch.float64}
        exact |= set() if LOW_BITS.codec_for(group, param.dtype) else {param.dtype}
        for spec in (each for each in self.states if each.name in self._hold_weights):
            if (dtype := spec.codec_for(group, param.dtype).arrays[0].dtype) not in exact:
                expected = "State(precise=True), as it holds weights, which rounding would change"
                refuse(owner, f"states[{spec.name!r}]", expected, f"one in {dtype_text(dtype)}")

    def try_out(self, group: Group) -> None:
        """Refuse an `update` that would go wrong with the group's options."""
        # At 0, where a schedule may start, these two would hide a part of the update.
        keywords = self._keywords(group, lr=0.1, weight_decay=0.1)
        trial.expect_elementwise(self.update, self.states, keywords)
        keywords = self._keywords(group, lr=1e-12, weight_decay=0)
        self._hold_weights |= {*trial.states_that_hold_weights(self.update, self.states, keywords)}
        for param in filter(is_trained, group["params"]):
            self.check_param(self.update.owner, group, param)

    def _keywords(self, group: Group, **numbers: float) -> dict[str, Any]:
        inputs = {each.name: numbers.get(each.name, each.read(group)) for each in self.declared}
        for name in (each.name for each in self.declared if each.kind == "scalar"):
            inputs[name] = trial.scalar(inputs[name])
        return keywords_of(inputs, trial.scalar)


def rule_set_of(
    owner: str,
    function: Callable[..., Any],
    specs: Sequence[StateSpec],
    hyperparameters: Mapping[str, Any],
    options: Collection[str],
) -> type[RuleSet]:
    """`options` are the names that every class has a use for."""
    for each in _KERNEL.inputs:
        default = hyperparameters.get(each.name, None if each.name == "lr" else 0)
        if not is_number(default):
            refuse(owner, f"hyperparameters[{each.name!r}]", "a number", repr(default))
    for name in hyperparameters:
        if name in (*options, "step", "grad_scale", "found_inf", "grad_norm") or "[" in name:
            refuse(owner, "hyperparameters", "names that no option or argument has", repr(name))
    taken = {"step", *LOW_BITS.keys}
    for spec in specs:
        if clashes := taken.intersection(spec.keys):
            refuse(owner, "states", "names whose keys nothing else uses", repr(min(clashes)))
        taken.update(spec.keys)

    update = Update(owner, function, tuple(spec.name for spec in specs))
    declared = tuple(x for item in hyperparameters.items() for x in _inputs_for(*item))
    steps = functools.partial(update_buckets, update)
    rule = Rule(owner, tuple(specs), declared, _KERNEL, steps, is_traceable=False)
    return type("UserRules", (_UserRules,), dict(rules=(rule,), update=update, declared=declared))
