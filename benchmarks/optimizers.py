"""One whole `optimizer.step()` against torch, DeepSpeed and the memory limit."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from torchops_ds.optim import FusedAdagrad, FusedAdam, FusedLamb, FusedLion, FusedSGD

from . import peers
from .harness import Contender, Result, compare
from .workloads import GPT2, SMALL, Shapes, parameters

Maker = Callable[[peers.Params], Contender]

LIMIT, TORCH, LAMB = "memory limit", "torch AdamW(fused=True)", "compiled LAMB"
TORCH_SGD, TORCH_ADAGRAD = "torch SGD(fused=True)", "torch Adagrad(fused=True)"
TORCH_AMSGRAD = "torch AdamW(amsgrad=True, fused=True)"
DS_ADAM, DS_LION = "DeepSpeedCPUAdam", "DeepSpeedCPULion"


def _step_of(optimizer: Callable[..., torch.optim.Optimizer], **options: object) -> Maker:
    options.update(lr=peers.LR, weight_decay=peers.WEIGHT_DECAY)
    return lambda params: optimizer(params, **options).step


_CONTENDERS: dict[str, dict[str, Maker]] = {
    "Adam": {
        "FusedAdam": _step_of(FusedAdam),
        TORCH: peers.torch_fused_adamw,
        DS_ADAM: peers.deepspeed_cpu_adam,
        LIMIT: partial(peers.memory_limit, states=2),
    },
    "Lion": {
        "FusedLion": _step_of(FusedLion),
        DS_LION: peers.deepspeed_cpu_lion,
        LIMIT: partial(peers.memory_limit, states=1),
    },
    "LAMB": {"FusedLamb": _step_of(FusedLamb), LAMB: peers.compiled_lamb},
    "SGD with momentum": {
        "FusedSGD": _step_of(FusedSGD, momentum=0.9),
        TORCH_SGD: _step_of(torch.optim.SGD, momentum=0.9, fused=True),
        LIMIT: partial(peers.memory_limit, states=1),
    },
    "Adagrad": {
        "FusedAdagrad": _step_of(FusedAdagrad),
        TORCH_ADAGRAD: _step_of(torch.optim.Adagrad, fused=True),
        LIMIT: partial(peers.memory_limit, states=1),
    },
    "AMSGrad": {
        "FusedAdam": _step_of(FusedAdam, amsgrad=True),
        TORCH_AMSGRAD: _step_of(torch.optim.AdamW, amsgrad=True, fused=True),
    },
}
_WORKLOADS: dict[str, Shapes] = {
    "GPT-2": GPT2,
    "1,000 small": SMALL,
    "flat 10M": [(10**7,)],
    "flat 100M": [(10**8,)],
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_CASES: list[tuple[str, str, str, dict[str, float]]] = [
    ("Adam", "fp32", "GPT-2", {TORCH: 1.05, DS_ADAM: 1.05, LIMIT: 0.95}),
    ("Adam", "bf16", "GPT-2", {TORCH: 2.0, DS_ADAM: 1.7}),
    ("Adam", "fp32", "flat 10M", {}),
    ("Adam", "fp32", "flat 100M", {}),
    ("Lion", "fp32", "GPT-2", {DS_LION: 1.2}),
    ("LAMB", "fp32", "GPT-2", {LAMB: 1.35}),
    ("LAMB", "fp32", "1,000 small", {LAMB: 5.0}),
    ("SGD with momentum", "fp32", "GPT-2", {TORCH_SGD: 1.0}),
    ("Adagrad", "fp32", "GPT-2", {TORCH_ADAGRAD: 1.0}),
    ("AMSGrad", "fp32", "GPT-2", {}),
]


def run(options: argparse.Namespace) -> Iterator[Result]:
    for optimizer, dtype, workload, targets in _CASES:
        title = f"{optimizer}, {dtype}, {workload}"
        if options.only in title:
            shapes, makers = _WORKLOADS[workload], _CONTENDERS[optimizer]
            steps = {
                name: make(parameters(shapes, _DTYPES[dtype])) for name, make in makers.items()
            }
            yield compare(title, steps, options.rounds, targets)
            del steps
