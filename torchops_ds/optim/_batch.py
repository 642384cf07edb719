"""The tensors of one op call. Dynamo traces this code, and eager mode runs it on every step, over
thousands of tensors: hence the plain lists and comprehensions."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from .._checks import NARROW_DTYPES, refusing_as
from .._rules import Rule
from . import _encoding, _seeds, _shards
from ._values import Group

GRAPHED_DEVICE = "cuda"

PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}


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
    plain = {type(param) for param in chosen} <= PLAIN_TYPES
    if plain and (
        all([param.is_cpu for param in chosen]) or len({param.device for param in chosen}) == 1
    ):
        return [(Place(chosen[0]), indices)] if chosen else []
    return by_place([Place(param) for param in chosen], indices)


def first_numbers(groups: Sequence[Group]) -> list[int]:
    """For each group, how many parameters the earlier ones have."""
    return [0, *itertools.accumulate([len(group["params"]) for group in groups])]


def as_scalar(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A hyperparameter as the ops take it."""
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


def controls_on(device: torch.device, controls: dict[str, Any]) -> dict[str, Any]:
    return {
        name: as_scalar(value, device) if isinstance(value, torch.Tensor) else value
        for name, value in controls.items()
    }


class Batch:
    """The parameters of one group, in one place, that have a gradient."""

    def __init__(
        self, rule: Rule, group: Group, numbers: tuple[int, int], place: Place, indices: list[int]
    ) -> None:
        """`numbers` count the earlier groups and their parameters; `indices` are in this one."""
        self.rule, self.group, self.place, self.indices = rule, group, place, indices
        self.group_number, self.first_number = numbers
        members = group["params"]
        self.owners = [members[index] for index in indices]
        self.params: list[Any] = self.owners
        self.grads: list[Any] = []
        self.scalars: list[torch.Tensor] = []
        self.states: list[list[torch.Tensor]] = []
        self.steps: list[torch.Tensor] = []
        self.masters: list[torch.Tensor] | None = None
        """Or extra bits."""
        self.scales: list[torch.Tensor] | None = None
        self.rounding_keys: list[int] | None = None
        self.needs_twin = False
        """Only an op's twin takes codes and extra bits, and rounds float16 at random."""

    def gather_inputs(self, with_grads: bool = True) -> None:
        self.params = self._local(self.owners)
        if with_grads and self.place.sharding is None:
            self.grads = [param.grad for param in self.owners]
        elif with_grads:
            self.grads = _shards.local_grads(self.owners)
        declared = [each for each in self.rule.inputs if each.kind == "scalar"]
        self.scalars = [self.scalar(each.read(self.group)) for each in declared]

    def gather_state(self, state: dict[Any, Any], seed: _seeds.Seed) -> None:
        """Raises KeyError if some state has yet to be created or converted."""
        states = [state[param] for param in self.owners]
        self.steps = [entry["step"] for entry in states]
        codes = _encoding.FINE_CODES if self.rule.fine_codes else _encoding.CODES
        suffix = codes if _encoding.has_codes(self.group) else ""
        arrays = [[entry[name + suffix] for entry in states] for name in self.rule.states]
        if any([array is None for each in arrays for array in each]):  # as torch's SGD allows
            raise KeyError
        self.states = [self._local(each) for each in arrays]
        if suffix and arrays:
            names = [name + _encoding.SCALES for name in self.rule.states]
            self.scales = [entry[name] for entry in states for name in names]
        dtypes = [param.dtype for param in self.owners]
        if (low_bits := _encoding.low_bits_name(self.group)) is not None:
            pairs = zip(dtypes, states, strict=True)
            self.masters = self._local(
                [entry[low_bits] for dtype, entry in pairs if dtype in NARROW_DTYPES]
            )
        if self._has_outdated_state(states, dtypes):
            raise KeyError
        rounded = _encoding.rounded_dtypes(self.group, set(dtypes))
        self.needs_twin = _encoding.is_encoded(self.group) or torch.float16 in rounded
        if rounded or self.needs_twin:
            sharded = self.place.sharding is not None
            self.rounding_keys = [
                _seeds.rounding_key(
                    _seeds.stream_of(seed, index, self.first_number + index),
                    _shards.first_position(param) if sharded else 0,
                )
                for index, param in zip(self.indices, self.owners, strict=True)
            ]

    def _has_outdated_state(self, states: list[Any], dtypes: list[torch.dtype]) -> bool:
        """Counts and dtypes first, which spares the usual step a look at every key."""
        group, names = self.group, self.rule.states
        used = len(states) * (1 + len(names)) + len(self.scales or []) + len(self.masters or [])
        is_usual = sum([len(entry) for entry in states]) == used
        if is_usual and not self.scales:
            of_param = {dtype: _encoding.state_dtype(dtype, group) for dtype in set(dtypes)}
            wanted = [of_param[dtype] for dtype in dtypes]
            is_usual = all([[array.dtype for array in each] == wanted for each in self.states])
        return not is_usual and any(
            [
                _encoding.is_outdated(entry, _encoding.arrays_of_rule(param, group, self.rule))
                for param, entry in zip(self.owners, states, strict=True)
            ]
        )

    def part(self, rule: Rule, positions: list[int]) -> "Batch":
        """Some members of a gathered batch with one state, for a pass of another rule."""

        def of(every: Any) -> Any:
            return every and [every[position] for position in positions]

        part = copy.copy(self)
        part.rule, part.states = rule, [of(each) for each in self.states]
        for name in ("indices", "owners", "params", "grads", "steps", "scales", "rounding_keys"):
            setattr(part, name, of(getattr(self, name)))
        if self.masters:
            masters = iter(self.masters)
            every = [next(masters) if p.dtype in NARROW_DTYPES else None for p in self.owners]
            part.masters = [master for master in of(every) if master is not None] or None
        return part

    def check(self, gate: torch.Tensor, host_state: bool) -> None:
        """Raise what the op would, and change nothing. There need be no gradients yet."""
        inputs = (self.rule.number, self.params, self.grads or None, self.scalars)
        state = (self.steps, self.masters, self.rounding_keys, *self.states)
        options = {
            "host_state": host_state,
            "scales": self.scales,
            "stochastic_rounding": _encoding.is_stochastic(self.group),
        }
        torch.ops.deepspeed._check_step_.default(gate, *inputs, *state, **options)

    def scalar(self, value: float | torch.Tensor) -> torch.Tensor:
        return as_scalar(value, self.place.device)

    def _local(self, tensors: list[Any]) -> list[torch.Tensor]:
        return tensors if self.place.sharding is None else [t.to_local() for t in tensors]


def check_before_any_runs(owner: str, batches: Sequence[Batch], first: int, on_host: bool) -> None:
    """The batches from `first` on."""
    if len(batches) <= first:
        return
    if torch.compiler.is_compiling():
        # Adding this 0 makes every op of the graph wait for the checks.
        gate = torch.zeros((), dtype=torch.float32, device=batches[0].scalars[0].device)
        for batch in batches[first:]:
            batch.check(gate, on_host)
        for batch in batches:
            batch.scalars[0] = batch.scalars[0] + batch.scalar(gate)
        return
    with internals.below_inplace_or_view():
        for batch in batches[first:]:
            with refusing_as(f"{owner}: param_groups[{batch.group_number}]"):
                batch.check(batch.scalars[0], on_host)


def expect_apart(owner: str, params: Sequence[torch.Tensor]) -> None:
    """That no two share memory, in whichever groups they are."""
    for _, indices in split_by_place(params, list(range(len(params)))):
        here = [params[index] for index in indices]
        with refusing_as(owner):
            torch.ops.deepspeed._check_step_.default(torch.empty(0), 0, here, None, [])
