"""The tensors that a stage works on.

Dynamo traces this code, and eager mode runs it over thousands of tensors in every step. Hence the
plain lists.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _shards
from .._checks import NARROW_DTYPES
from .._state.codecs import StateCodec
from .rule import Rule

GRAPHED_DEVICE = "cuda"

Controls = dict[str, Any]
"""The op arguments that hold for a whole step: those of loss scaling and of clipping."""

_ONE_FOR_EACH: tuple[str, ...] = ("indices", "numbers", "whole_params", "params", "grads", "steps")
_ONE_FOR_EACH += ("low_bits", "rounding_keys")


class Place:
    """A device and, for DTensors, a way of sharding: what the tensors of a batch have in common."""

    def __init__(self, param: Tensor) -> None:
        self.device = param.device
        self.sharding = _shards.Sharding(param) if _shards.is_sharded(param) else None

    def matches(self, other: "Place") -> bool:
        if self.sharding is None or other.sharding is None:
            return self.sharding is other.sharding and self.device == other.device
        return self.device == other.device and self.sharding.matches(other.sharding)

    def local(self, tensors: list[Any]) -> list[Any]:
        """This rank's shard of each."""
        return (
            tensors
            if self.sharding is None
            else [t if t is None else t.to_local() for t in tensors]
        )


def by_place(places: Sequence[Place], items: Sequence[Any]) -> list[tuple[Place, list[Any]]]:
    """Sort the items by their places."""
    found: list[tuple[Place, list[Any]]] = []
    for place, item in zip(places, items, strict=True):
        known = [members for other, members in found if place.matches(other)]
        if known:
            known[0].append(item)
        else:
            found.append((place, [item]))
    return found


class Batch:
    """Parameters that have one rule, group and place. Each list has an item for each of them."""

    def __init__(self, rule: Rule, place: Place, whole_params: list[Tensor]) -> None:
        self.rule, self.place = rule, place
        self.group_number = 0
        self.indices: list[int] = []
        self.numbers: list[int] = []
        """Their positions in the group, and among the parameters of all groups."""
        self.whole_params = whole_params
        """The parameters themselves. `params` and all other lists have this rank's shards."""
        self.params: list[Any] = []
        self.grads: list[Any] = []
        self.inputs: dict[str, Any] = {}
        """The hyperparameters by the names that the op has for them, and "maximize"."""
        self.steps: list[Tensor] = []
        self.codecs: dict[str, StateCodec] = {}
        """By the name of the buffer."""
        self.arrays: dict[str, list[Tensor]] = {}
        """The arrays of those codecs, by key."""
        self.block = 1
        """If it is over 1, all arrays are row-major, and are cut only at its multiples."""
        self.low_bits: list[Any] | None = None
        """Masters or extra bits, with None for a parameter that is wider than 16 bits."""
        self.rounding_keys: list[int] | None = None
        self.stochastic = False
        self.needs_private_op = False
        """Whether it has what the public ops do not take. See `_list_step_` in ops.cpp."""
        self.fuses = False
        """Whether the user has compiled this step, so that a stage in Python may compile too."""
        self.passed: Any = None
        """What the last stage has left for the next one, or for the optimizer's reports."""

    def is_native(self) -> bool:
        """Whether the kernels know all its codecs."""
        return all([codec.is_native for codec in self.codecs.values()])

    def changed(self, **fields: Any) -> "Batch":
        batch = copy.copy(self)
        vars(batch).update(fields)
        return batch

    def take(self, positions: Sequence[int]) -> "Batch":
        """Some of its parameters. If a stage has passed rows on, they must be consecutive."""

        def of(every: Any) -> Any:
            return every and [every[position] for position in positions]

        return self.changed(
            **{name: of(getattr(self, name)) for name in _ONE_FOR_EACH},
            arrays={key: of(every) for key, every in self.arrays.items()},
            passed=None if self.passed is None else self.passed[positions[0] : positions[-1] + 1],
        )


def as_scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """A hyperparameter as the ops take it, beside tensors on `device`."""
    if isinstance(value, Tensor):
        tensor = value.float() if value.dtype in NARROW_DTYPES else value
        if torch.compiler.is_compiling() and device.type == GRAPHED_DEVICE:
            # Inductor captures an op that reads a CPU tensor, but leaves this copy outside.
            return tensor.to(device, non_blocking=True)
        return tensor if tensor.is_cpu or tensor.device == device else tensor.to(device)
    if not torch.compiler.is_compiling():
        return torch.scalar_tensor(float(value), dtype=torch.float64, device="cpu")
    # Of the ways to make a tensor, only this keeps a changing float out of the graph. On CUDA
    # it lives on the device, or a CUDA graph would capture its present value.
    where = device if device.type == GRAPHED_DEVICE else "cpu"
    return torch.ones((), dtype=torch.float64, device=where) * value


def scalars_on(device: torch.device, values: dict[str, Any]) -> dict[str, Any]:
    """With each tensor among them where an op on `device` can read it."""
    return {
        name: as_scalar(value, device) if isinstance(value, Tensor) else value
        for name, value in values.items()
    }
