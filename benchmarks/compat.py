"""DeepSpeed's own optimizer class, on our `cpu_adam` module and on the one that it compiles."""

import argparse
import math
from collections.abc import Iterator
from unittest import mock

import torch

from . import peers
from .harness import Contender, Result, compare
from .workloads import GPT2, Shapes, parameters

OURS, STOCK = "on torchops_ds", "on DeepSpeed's module"

_FLAT = [(sum(map(math.prod, GPT2)),)]  # as ZeRO passes a group

# The tensors, their dtype, whether the state is float32, and the target.
_CASES: dict[str, tuple[Shapes, torch.dtype, bool, dict[str, float]]] = {
    "fp32, GPT-2": (GPT2, torch.float32, True, {STOCK: 1.05}),
    "fp32, GPT-2 in one tensor": (_FLAT, torch.float32, True, {}),
    "bf16, GPT-2": (GPT2, torch.bfloat16, False, {STOCK: 1.5}),
    "bf16 with fp32 state, GPT-2": (GPT2, torch.bfloat16, True, {}),
}


def _step(shapes: Shapes, dtype: torch.dtype, wide_state: bool) -> Contender:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    options = {"weight_decay": peers.WEIGHT_DECAY, "fp32_optimizer_states": wide_state}
    return DeepSpeedCPUAdam(parameters(shapes, dtype), peers.LR, **options).step


def run(options: argparse.Namespace) -> Iterator[Result]:
    from torchops_ds.compat._builders import BUILDERS

    builder = BUILDERS["CPUAdamBuilder"]

    for name, (shapes, dtype, wide_state, targets) in _CASES.items():
        title = f"DeepSpeedCPUAdam.step(), {name}"
        if options.only in title:
            # What install() does, for one optimizer: the peer must keep DeepSpeed's module.
            with mock.patch("deepspeed.ops.adam.cpu_adam.CPUAdamBuilder", builder):
                steps = {OURS: _step(shapes, dtype, wide_state)}
            steps[STOCK] = _step(shapes, dtype, wide_state)
            if dtype == torch.float32:
                steps["memory limit"] = peers.memory_limit(parameters(shapes), states=2)
            yield compare(title, steps, options.rounds, targets)
            del steps
