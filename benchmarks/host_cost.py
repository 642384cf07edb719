"""Steps on many small tensors, where the time goes into reaching them."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchops_ds.optim import FusedAdam

from . import peers
from .harness import Contender, Result, compare
from .optimizers import DS_ADAM, TORCH
from .workloads import LORA, SMALL, TINY, Shapes, parameters, scattered_heap

OURS, COMPILED = "FusedAdam", "FusedAdam, compiled"
OURS_APART, TORCH_APART = "FusedAdam, a group each", "torch, a group each"

# A step takes about a millisecond, so more rounds cost little.
_MORE_ROUNDS = 10


def _ours(params: Any) -> Contender:
    return FusedAdam(params, peers.LR, weight_decay=peers.WEIGHT_DECAY).step


def _layerwise(params: peers.Params) -> Any:
    return [{"params": [p], "lr": peers.LR * 0.99**depth} for depth, p in enumerate(params)]


_MAKERS: dict[str, Callable[[peers.Params], Contender]] = {
    OURS: _ours,
    COMPILED: lambda params: torch.compile(_ours(params), fullgraph=True),
    OURS_APART: lambda params: _ours(_layerwise(params)),
    TORCH: peers.torch_fused_adamw,
    TORCH_APART: lambda params: peers.torch_fused_adamw(_layerwise(params)),
    DS_ADAM: peers.deepspeed_cpu_adam,
}


class _Case(NamedTuple):
    shapes: Shapes
    rows: dict[str, float | None]
    """Ours first, and each peer with its target."""
    scattered: bool = False


_CASES = {
    "1,000 tiny": _Case(TINY, {OURS: None, TORCH: 3.0}),
    "1,000 small": _Case(SMALL, {OURS: None, TORCH: 1.8, DS_ADAM: 1.8}),
    "LoRA": _Case(LORA, {OURS: None, TORCH: None, DS_ADAM: None}),
    "150 tiny in 150 groups": _Case(TINY[:150], {OURS_APART: None, TORCH_APART: None, OURS: None}),
    "150 tiny, compiled": _Case(TINY[:150], {COMPILED: None, TORCH: 1.0, OURS: None}),
    # Last, as the heap stays so.
    "1,000 small, scattered heap": _Case(SMALL, {OURS: None, TORCH: 1.8, DS_ADAM: 1.8}, True),
}


def run(options: argparse.Namespace) -> Iterator[Result]:
    for workload, (shapes, rows, scattered) in _CASES.items():
        title = f"Adam, fp32, {workload}"
        if options.only in title:
            with scattered_heap() if scattered else contextlib.nullcontext():
                steps = {name: _MAKERS[name](parameters(shapes)) for name in rows}
                targets = {name: target for name, target in rows.items() if target}
                yield compare(title, steps, _MORE_ROUNDS * options.rounds, targets)
            del steps
