"""Makes a rule of what a subclass of `ElementwiseOptimizer` declares, and tries it out."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from .._checks import FINITE, is_number, refuse
from .._declarations import KERNELS, Input
from .._state.buffers import LOW_BITS, Buffer
from .._values import Group, plain
from .elementwise import Update, keywords_of, run_stage
from .rule import Kind, Rule, Stage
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

    def check(self, owner: str, group: Group) -> None:
        lengths = {each.key: int(each.preset) + 1 for each in self.declared if type(each) is _Item}
        for key, length in lengths.items():
            if not isinstance(plain(group[key]), tuple | list) or len(group[key]) != length:
                refuse(owner, key, f"{length} numbers", repr(group[key]))


def rule_set_of(
    owner: str,
    function: Callable[..., Any],
    never_negative: Mapping[str, bool],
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
    buffers = tuple(Buffer(name, sign) for name, sign in never_negative.items())
    taken = {"step", *LOW_BITS.keys()}
    for buffer in buffers:
        if clashes := taken.intersection(buffer.keys()):
            refuse(owner, "states", "names whose keys nothing else uses", repr(min(clashes)))
        taken.update(buffer.keys())

    update = Update(owner, function, tuple(never_negative))
    declared = tuple(x for item in hyperparameters.items() for x in _inputs_for(*item))
    unused = [x._replace(key="") for x in _KERNEL.inputs if x.name not in hyperparameters]
    stage = Stage(
        Kind.ELEMENTWISE, functools.partial(run_stage, update, [x.name for x in declared])
    )
    rule = Rule(owner, buffers, (*declared, *unused), (stage,), _KERNEL, op=None)
    return type("UserRules", (_UserRules,), dict(rules=(rule,), update=update, declared=declared))


@torch.no_grad()
def try_out(rules: RuleSet, group: Group) -> None:
    """Refuse an `update` whose results are malformed, or depend on how tensors are cut."""
    assert isinstance(rules, _UserRules)
    generator, update = torch.Generator().manual_seed(0), rules.update

    def scalar(value: Any) -> torch.Tensor:
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")

    inputs = {
        x.name: scalar(x.read(group)) if x.kind == "scalar" else x.read(group)
        for x in rules.declared
    }
    # At 0, where a schedule may start, these would hide a part of the update.
    inputs.update({name: scalar(0.1) for name in ("lr", "weight_decay") if name in inputs})
    keywords = {"step": scalar(3), **keywords_of(inputs, scalar)}
    values = torch.randn(2 + len(update.states), 256, generator=generator, device="cpu").float()
    values *= torch.logspace(-1, 1, 256, device="cpu")
    for row, buffer in zip(values[2:], rules.buffers, strict=True):
        row.copy_(row.abs() if buffer.never_negative else row)

    def results(columns: Any, shape: tuple[int, ...] = (-1,)) -> torch.Tensor:
        weight, grad, *states = values[:, columns].clone().unflatten(1, shape)
        return torch.stack(update(weight, grad, states, keywords)).flatten(1)

    def are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)

    some = torch.arange(90, 0, -3, device="cpu")
    with torch.random.fork_rng(devices=[]):
        whole, again, apart = results(slice(None)), results(slice(None)), results(some)
        reshaped = [results(slice(None), shape) for shape in [(16, 16), (4, 4, 4, 4)]]
    if not are_close(whole, again):  # noise hides the answers
        return
    expected = "results that depend on each element alone (it gets pieces of tensors)"
    if not are_close(whole[:, some], apart):
        refuse(update.owner, "update", expected, "ones that change with the other elements")
    if not all(are_close(whole, each) for each in reshaped):
        got = "ones that change with the shape; put matrices and vectors into groups of their own"
        refuse(update.owner, "update", expected, got)
