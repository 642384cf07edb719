"""Tries a user's `update` on a few values, to find what the optimizer could not run rightly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import refuse
from .._state.specs import StateSpec
from .._torch.dispatcher import DispatchMode, op_name, tensors_in, written_arguments
from .._torch.tensors import storage_id
from .elementwise import Update

# The later ones are multiples of most periods, for rules that do something every so many steps.
_STEPS = (1, 2, 3, 720_720, 1_000_000, 1 << 20)
_PRIME = 251
_EACH_ALONE = "results that depend on each element alone (it gets pieces of tensors)"


def scalar(value: Any) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _are_close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)


def _values(specs: Sequence[StateSpec]) -> Tensor:
    """A row each for the weight, the gradient and the states."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2 + len(specs), 256, generator=generator, device="cpu").float()
    values *= torch.logspace(-1, 1, 256, device="cpu")
    for row, spec in zip(values[2:], specs, strict=True):
        row.copy_(row.abs() if spec.never_negative else row)
    return values


class _Reductions(DispatchMode):
    """Follows the values that an op has made of several elements of a piece.

    A piece has a prime length, so only a result with a value for each element has a multiple of it.
    """

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        super().__init__()
        self._of_pieces = {id(piece): piece for piece in pieces}
        self._reduced: dict[Any, tuple[str, Tensor]] = {}
        self.escaped: str | None = None
        """A reduction whose result has become a Python number, which cannot be followed."""

    def source_of(self, tensor: Tensor) -> str | None:
        """The op that has reduced a piece on the way to this tensor."""
        found = self._reduced.get(id(tensor)) or self._reduced.get(("memory", storage_id(tensor)))
        return found and found[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, inputs = op(*args, **(kwargs or {})), tensors_in((args, kwargs))
        name, outputs = op_name(op), tensors_in(result)
        source = next(filter(None, map(self.source_of, inputs)), None)
        sizes = {each.numel() for each in inputs if id(each) in self._of_pieces}
        if source and not outputs and source not in ("aten::any", "aten::all"):  # those are checks
            self.escaped = source
        if name.startswith("aten::new_") or not (source or sizes):
            return result
        is_a_selection = torch.Tag.dynamic_output_shape in op.tags
        for output in outputs:
            keeps_each = is_a_selection or output.numel() in sizes or output.numel() % _PRIME == 0
            if keeps_each and not source:
                self._of_pieces[id(output)] = output
            else:
                key = ("memory", storage_id(output)) if written_arguments(op) else id(output)
                self._reduced[key] = source or name, output
        return result


def _expect_no_reduction(update: Update, values: Tensor, keywords: Mapping[str, Any]) -> None:
    """Its results need not show one: a maximum may hide it for the values that are tried."""
    weight, grad, *states = pieces = [row[:_PRIME].clone() for row in values]
    with _Reductions(pieces) as watch:
        results = update(weight, grad, states, keywords)
    if source := watch.escaped or next(filter(None, map(watch.source_of, results)), None):
        refuse(update.owner, "update", _EACH_ALONE, f"ones that depend on a call of {source}")


@torch.no_grad()
def expect_elementwise(
    update: Update, specs: Sequence[StateSpec], keywords: Mapping[str, Any]
) -> None:
    """Refuse an `update` whose results are malformed, or depend on how tensors are cut."""
    values = _values(specs)

    def results(columns: Any, shape: tuple[int, ...] = (-1,)) -> Tensor:
        weight, grad, *states = values[:, columns].clone().unflatten(1, shape)
        return torch.stack(update(weight, grad, states, {**keywords, "step": scalar(3)})).flatten(1)

    some = torch.arange(90, 0, -3, device="cpu")
    with torch.random.fork_rng(devices=[]):
        whole, again, apart = results(slice(None)), results(slice(None)), results(some)
        reshaped = [results(slice(None), shape) for shape in [(16, 16), (4, 4, 4, 4)]]
        for step in _STEPS:
            _expect_no_reduction(update, values, {**keywords, "step": scalar(step)})
    if not _are_close(whole, again):  # noise hides the answers
        return
    if not _are_close(whole[:, some], apart):
        refuse(update.owner, "update", _EACH_ALONE, "ones that change with the other elements")
    if not all(_are_close(whole, each) for each in reshaped):
        got = "ones that change with the shape; put matrices and vectors into groups of their own"
        refuse(update.owner, "update", _EACH_ALONE, got)


@torch.no_grad()
def states_that_hold_weights(
    update: Update, specs: Sequence[StateSpec], keywords: Mapping[str, Any]
) -> list[str]:
    """Those whose rounding errors reach the weights, with no gradient and at no learning rate."""
    start = _values([])[0]

    def weights_after(change: Callable[[str, Tensor], Tensor]) -> Tensor:
        weight, states, seen = start, [start * each.starts_as_weight for each in specs], []
        with torch.random.fork_rng(devices=[]):
            for step in (*range(1, 13), *_STEPS[3:]):
                arguments = {**keywords, "step": scalar(step)}
                weight, *states = update(weight, torch.zeros_like(start), states, arguments)
                states = [*map(change, update.states, states)]
                seen.append(weight)
        return torch.stack(seen)

    def is_sensitive_to(name: str) -> bool:
        found = weights_after(lambda each, value: value * 1.05 if each == name else value)
        return not _are_close(found, exact)

    exact = weights_after(lambda _, value: value)
    return [*filter(is_sensitive_to, update.states)]
