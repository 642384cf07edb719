"""Takes a step's matrices a few at a time, so that the workspace is bounded."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_ELEMENTS_OF_A_RANK = 1 << 24


def cost(shape: Sequence[int]) -> int:
    """Of the products, in proportion."""
    return math.prod(shape) * min(shape[0], math.prod(shape[1:]))


def rounds(params: Sequence[torch.Tensor], ranks: int = 1) -> Iterator[list[int]]:
    """The indices of each, in rising order. Equal shapes go together, and each rank gets one."""
    members: list[int] = []
    size = 0
    for index in sorted(range(len(params)), key=lambda i: -cost(params[i].shape)):
        numel = params[index].numel()
        if len(members) >= ranks and size + numel > ranks * _ELEMENTS_OF_A_RANK:
            yield sorted(members)
            members, size = [], 0
        members.append(index)
        size += numel
    if members:
        yield sorted(members)


def workspace_for(param: torch.Tensor) -> torch.Tensor:
    """Zeros, as a skipped step writes nothing to it."""
    return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))


def uncounted(steps: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies for the first pass. The last one advances the counts."""
    return list(torch.stack([step.reshape(()) for step in steps]).unbind())


def only_skipping(controls: dict[str, Any]) -> dict[str, Any]:
    """For the last pass, which must skip when the first has, and scale nothing."""
    norm, skipping = controls.get("grad_norm"), {"found_inf": controls.get("found_inf")}
    return skipping if norm is None else {**skipping, "grad_norm": norm * 0, "max_grad_norm": 1.0}
