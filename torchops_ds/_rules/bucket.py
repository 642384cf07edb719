"""Parameters that one call of an op can take. Dynamo traces this code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch
from torch import Tensor

from .. import _shards
from .._checks import NARROW_DTYPES
from .._operands import Operands
from .._values import Group
from .rule import Rule, Update

GRAPHED_DEVICE = "cuda"

Arguments = TypeVar("Arguments", bound=Mapping[str, Any])


class Controls(TypedDict, total=False):
    """The op arguments that hold for a whole step: those of loss scaling and of clipping."""

    grad_scale: Tensor
    found_inf: Tensor
    grad_norm: Tensor
    max_grad_norm: float


class Place:
    """A device and, for DTensors, a way of sharding."""

    def __init__(self, param: Tensor) -> None:
        self.device = param.device
        self.sharding = _shards.Sharding(param) if _shards.is_sharded(param) else None

    def holds(self, param: Tensor) -> bool:
        if param.device != self.device or _shards.is_sharded(param) != (self.sharding is not None):
            return False
        return self.sharding is None or self.sharding.matches(_shards.Sharding(param))


class Bucket(NamedTuple):
    """The parameters that have one rule, one group and one place."""

    rule: Rule
    place: Place
    group_number: int
    inputs: dict[str, Any]
    """The hyperparameters by the names that the op has for them, and "maximize"."""
    members: list[Operands]
    controls: Controls | None = None
    """In place of the step's."""

    def update(self) -> Update | None:
        """Its rule's function for it, or None if one call of the kernel does it all."""
        is_for_shards = self.place.sharding is not None and self.rule.update_shards is not None
        return self.rule.update_shards if is_for_shards else self.rule.update


def alike(buckets: Sequence[Bucket], by_rule: bool) -> list[list[Bucket]]:
    """Sort them by their places, and maybe by their rules too."""
    found: list[list[Bucket]] = []
    for bucket in buckets:
        for known in found:
            has_its_rule = not by_rule or known[0].rule.name == bucket.rule.name
            if has_its_rule and known[0].place.holds(bucket.members[0].param):
                known.append(bucket)
                break
        else:
            found.append([bucket])
    return found


def consecutive_runs(members: Sequence[Operands]) -> list[tuple[int, int]]:
    """Their numbers as ranges, since an index tensor would have to go to the device each step."""
    numbers = [member.number for member in members]
    starts = [i for i, number in enumerate(numbers) if i == 0 or number != numbers[i - 1] + 1]
    ends = [*starts[1:], len(numbers)]
    return [(numbers[start], numbers[end - 1] + 1) for start, end in zip(starts, ends, strict=True)]


def inputs_of(rule: Rule, group: Group, device: torch.device) -> dict[str, Any]:
    inputs: dict[str, Any] = {"maximize": bool(group["maximize"])}
    for declared in rule.inputs:
        value = declared.read(group)
        if declared.kind == "scalar":
            value = as_scalar(value, device)
        elif declared.kind != "verbatim":
            value = bool(value) if declared.kind == "flag" else float(value)
        inputs[declared.name] = value
    return inputs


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


def scalars_on(device: torch.device, values: Arguments) -> Arguments:
    """With each tensor among them where an op on `device` can read it."""
    return {  # type: ignore[return-value]
        name: as_scalar(value, device) if isinstance(value, Tensor) else value
        for name, value in values.items()
    }
