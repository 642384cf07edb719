"""Runs a stage beside the weights, though its state is on the host."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .batch import Batch, Controls


def with_state_on_the_device(
    function: Callable[[Controls, Batch], Tensor | None], controls: Controls, batch: Batch
) -> Tensor | None:
    """`function` gets copies of the state, and what it leaves in them goes back."""
    device = batch.params[0].device
    copies: list[tuple[Any, Any]] = []

    def copied(arrays: list[Any]) -> list[Any]:
        there = [None if array is None else array.to(device) for array in arrays]
        copies.extend((old, new) for old, new in zip(arrays, there, strict=True) if old is not new)
        return there

    keys = [array.key for codec in batch.codecs.values() for array in codec.arrays]
    moved = batch.changed(
        grads=[grad.to(device) for grad in batch.grads],
        steps=copied(batch.steps),
        arrays={key: copied(batch.arrays[key]) for key in keys},
        low_bits=batch.low_bits and copied(batch.low_bits),
    )
    result = function(controls, moved)
    for array, copy in copies:
        array.copy_(copy)
    return result
