"""What a rule declares."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._declarations import Input, Kernel
from .._state.buffers import Buffer


class Kind(enum.Enum):
    """How much of a tensor a stage must see at once."""

    ELEMENTWISE = "each element alone, so a store may cut the tensor into parts"
    REDUCE = "sums over all of a shard, so a store must not cut it"
    MATRIX = "whole matrices, on the parameters' device"


class Stage(NamedTuple):
    kind: Kind
    run: Callable[[Any, list[Any]], None]
    """Takes a kernels.Step and some Batches. It leaves its result in each batch's `passed`."""


class Rule(NamedTuple):
    name: str
    buffers: tuple[Buffer, ...]
    inputs: tuple[Input, ...]
    """Its hyperparameters, and where a group keeps them."""
    stages: tuple[Stage, ...]
    kernel: Kernel
    """The one whose checks its tensors must pass before the first stage."""
    op: str | None
    """One op that does all the stages, for tensors that it can see whole."""
    reports: bool = False
    """Whether the last stage leaves a number for each parameter."""
    rounds: Callable[[list[Any]], Iterator[list[Any]]] | None = None
    """Cuts batches into smaller ones that take all stages in turn, to bound a workspace."""

    shards_are_traceable: bool = True
    """Whether a graph can hold its stages for DTensors."""

    def has(self, kind: Kind) -> bool:
        return any([stage.kind is kind for stage in self.stages])
