"""The tensors of one op call. Dynamo traces this code, and eager mode runs it on every step, over
thousands of tensors: hence the plain lists and comprehensions."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from ..meta.call import NARROW_DTYPES
from . import _options, _shards
from ._values import Group

GRAPHED_DEVICE = "cuda"

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}


def rounding_key(seed: int, param_number: int, first_position: int = 0) -> int:
    """Checkpoints resume on this formula, so it is frozen."""
    stream = (seed * 1_000_003 + param_number) % 2**31
    return stream * 2**32 + first_position % 2**32


class Place:
    """A device and, for DTensors, a way of sharding: what the tensors of a batch have in common."""

    def __init__(self, param: torch.Tensor) -> None:
        self.device = param.device
        self.sharding = _shards.Sharding(param) if _shards.is_sharded(param) else None

    def matches(self, other: "Place") -> bool:
        if self.sharding is None or other.sharding is None:
            return self.sharding is other.sharding and self.device == other.device
        return self.device == other.device and self.sharding.matches(other.sharding)


def by_place(places: Sequence[Place], items: Sequence[Any]) -> list[tuple[Place, list[Any]]]:
    found: list[tuple[Place, list[Any]]] = []
    for place, item in zip(places, items, strict=True):
        known = [members for other, members in found if place.matches(other)]
        if known:
            known[0].append(item)
        else:
            found.append((place, [item]))
    return found


def split_by_place(
    params: Sequence[torch.Tensor], indices: list[int]
) -> list[tuple[Place, list[int]]]:
    """Sort the indices of a group's parameters by place."""
    chosen = [params[index] for index in indices]
    plain = {type(param) for param in chosen} <= _PLAIN_TYPES
    if plain and (
        all([param.is_cpu for param in chosen]) or len({param.device for param in chosen}) == 1
    ):
        return [(Place(chosen[0]), indices)] if chosen else []
    return by_place([Place(param) for param in chosen], indices)


class Batch:
    """The parameters of one group, in one place, that have a gradient."""

    def __init__(
        self, group: Group, group_number: int, first_number: int, place: Place, indices: list[int]
    ) -> None:
        """`first_number` counts the parameters of earlier groups; `indices` are within this one."""
        self.group, self.group_number = group, group_number
        self.first_number, self.indices = first_number, indices
        self.place = place
        members = group["params"]
        self.owners = [members[index] for index in indices]
        self.params: list[Any] = self.owners
        self.grads: list[Any] = [param.grad for param in self.owners]
        if place.sharding is not None:
            self.params = [param.to_local() for param in self.owners]
            self.grads = _shards.local_grads(self.owners)
        self.moments: list[list[torch.Tensor]] = []
        self.steps: list[torch.Tensor] = []
        self.masters: list[torch.Tensor] | None = None
        self.scalars: dict[str, torch.Tensor] = {}
        self.rounding_keys: list[int] | None = None

    def gather_state(self, state: dict[Any, Any], moment_names: Sequence[str]) -> None:
        """Raises KeyError if some state has yet to be created."""
        states = [state[param] for param in self.owners]
        self.steps = [entry["step"] for entry in states]
        self.moments = [self._local([entry[name] for entry in states]) for name in moment_names]
        if self.group["master_weights"]:
            pairs = zip(self.owners, states, strict=True)
            self.masters = self._local(
                [entry["master_param"] for param, entry in pairs if param.dtype in NARROW_DTYPES]
            )

    def gather_options(self, after_betas: Sequence[str]) -> None:
        group = self.group
        values = {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1]}
        values.update({name: group[name] for name in after_betas})
        self.scalars = {name: self.scalar(value) for name, value in values.items()}
        self.rounding_keys = self._rounding_keys()

    def check(self, gate: torch.Tensor) -> None:
        """Raise what the op would, and change nothing."""
        exp_avgs, exp_avg_sqs, *_ = [*self.moments, None, None]
        lists = (self.params, self.grads, exp_avgs, exp_avg_sqs, self.steps or None, self.masters)
        torch.ops.deepspeed._check_step_.default(gate, *lists, self.rounding_keys, **self.scalars)

    def _rounding_keys(self) -> list[int] | None:
        if not self.group["stochastic_rounding"]:
            return None
        seed, sharded = int(self.group["rounding_seed"]), self.place.sharding is not None
        return [
            rounding_key(
                seed, self.first_number + index, _shards.first_position(param) if sharded else 0
            )
            for index, param in zip(self.indices, self.owners, strict=True)
        ]

    def guard_numbers(self, owner: str) -> None:
        """While tracing: no op checks the numbers that `scalar` puts on the device."""
        if self.place.device.type == GRAPHED_DEVICE:
            _options.guard_hyperparameters(owner, self.group)

    def scalar(self, value: float | torch.Tensor) -> torch.Tensor:
        """A hyperparameter as the ops take it."""
        device = self.place.device
        if isinstance(value, torch.Tensor):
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

    def run(self, op: Any, options: dict[str, Any], *more: torch.Tensor) -> Any:
        """Call a fused op on this batch. `more` are its arguments after the hyperparameters."""
        lists = (self.params, self.grads, *self.moments, self.steps)
        arguments = (*lists, *self.scalars.values(), *more)
        options = {**options, "master_params": self.masters, "rounding_keys": self.rounding_keys}
        if torch.compiler.is_compiling():
            return op(*arguments, **options)
        # Bumping versions here spares the lists a second trip between Python and C++, and doing it
        # first finds the tensors in the cache, which the step then flushes.
        written = [self.params, *self.moments, self.steps, self.masters or []]
        for tensors in written if self.params is self.owners else [*written, self.owners]:
            torch.autograd.graph.increment_version(tensors)
        with internals.below_inplace_or_view():
            return op(*arguments, **options)

    def _local(self, tensors: list[Any]) -> list[torch.Tensor]:
        return tensors if self.place.sharding is None else [t.to_local() for t in tensors]


def check_before_any_runs(owner: str, batches: Sequence[Batch], first: int) -> None:
    """An op checks only its own batch, when earlier ones have moved. So check from `first` on."""
    if len(batches) <= first:
        return
    if torch.compiler.is_compiling():
        # Adding this 0 makes every op of the graph wait for the checks.
        gate = torch.zeros((), dtype=torch.float32, device=batches[0].scalars["lr"].device)
        for batch in batches[first:]:
            batch.check(gate)
        for batch in batches:
            batch.scalars["lr"] = batch.scalars["lr"] + batch.scalar(gate)
        return
    with internals.below_inplace_or_view():
        for batch in batches[first:]:
            try:
                batch.check(batch.scalars["lr"])
            except ValueError as error:
                reason = str(error).removeprefix("step: ")
                raise ValueError(f"{owner}: param_groups[{batch.group_number}]: {reason}") from None
