"""Adafactor against its peers, and a rule that is written in Python against its kernel."""

import argparse
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from torchops_ds.optim import ElementwiseOptimizer, FusedAdafactor, FusedAdam, State

from . import peers
from .harness import Result, compare
from .workloads import GPT2, parameters


class Adam(ElementwiseOptimizer):
    states: ClassVar = {"mean": State(), "variance": State(never_negative=True)}
    hyperparameters: ClassVar = {
        "lr": 1e-3,
        "betas": peers.BETAS,
        "eps": peers.EPS,
        "weight_decay": 0.0,
    }

    @staticmethod
    def update(  # type: ignore[override]
        weight: Any,
        grad: Any,
        state: Any,
        step: Any,
        lr: Any,
        betas: Any,
        eps: Any,
        weight_decay: Any,
    ) -> Any:
        mean = state["mean"].lerp(grad, 1 - betas[0])
        variance = state["variance"].lerp(grad * grad, 1 - betas[1])
        root = (variance / (1 - betas[1] ** step)).sqrt() + eps
        moved = weight * (1 - lr * weight_decay) - lr / (1 - betas[0] ** step) * mean / root
        return moved, {"mean": mean, "variance": variance}


def _adafactor(title: str, dtype: torch.dtype, rounds: int) -> Iterator[Result]:
    from transformers.optimization import Adafactor

    bare: dict[str, Any] = {"lr": peers.LR, "scale_parameter": False, "relative_step": False}
    steps = {
        "FusedAdafactor": FusedAdafactor(parameters(GPT2, dtype)).step,
        "torch": torch.optim.Adafactor(parameters(GPT2, dtype)).step,
        "transformers": Adafactor(parameters(GPT2, dtype), **bare).step,
    }
    yield compare(title, steps, rounds, {"torch": 6.0, "transformers": 6.0})


def run(options: argparse.Namespace) -> Iterator[Result]:
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        if options.only in (title := f"Adafactor, {name}, GPT-2"):
            yield from _adafactor(title, dtype, options.rounds)
    modes = {"fp32": (torch.float32, {}, 1.5), "7 bytes": (torch.bfloat16, peers.SEVEN_BYTES, 3.0)}
    for name, (dtype, mode, slowest) in modes.items():
        if options.only in (title := f"Adam as an ElementwiseOptimizer, {name}, GPT-2"):
            compiled, fused, eager = (
                kind(
                    parameters(GPT2, dtype), peers.LR, weight_decay=peers.WEIGHT_DECAY, **mode
                ).step
                for kind in (Adam, FusedAdam, Adam)
            )
            steps = {"compiled": torch.compile(compiled), "FusedAdam": fused, "eager": eager}
            yield compare(title, steps, options.rounds, {"FusedAdam": 1 / slowest})
