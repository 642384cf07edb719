"""A step with clipping or mixed precision, against the passes that torch needs for the same."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchops_ds import _C
from torchops_ds.optim import FusedAdam

from . import peers
from .harness import Contender, Result, compare
from .peers import MAX_GRAD_NORM, SEVEN_BYTES
from .workloads import GPT2, parameters


def _ours(dtype: torch.dtype, **options: Any) -> Contender:
    params = parameters(GPT2, dtype)
    return FusedAdam(params, lr=peers.LR, weight_decay=peers.WEIGHT_DECAY, **options).step


def _with_avx2(step: Contender) -> Contender:
    """As under ATEN_CPU_CAPABILITY=avx2, but for this step alone."""

    def run() -> None:
        widest = _C.instruction_set()
        _C.use_instruction_set("avx2" if widest.startswith("avx") else widest)
        step()
        _C.use_instruction_set(widest)

    return run


def _torch_mastered() -> Contender:
    return peers.torch_mastered(parameters(GPT2, torch.bfloat16))


def _torchao(name: str) -> Contender:
    return peers.torchao_adamw(parameters(GPT2, torch.bfloat16), name)


_CASES: dict[str, list[tuple[str, Callable[[], Contender], float | None]]] = {
    "Adam, fp32 with clipping, GPT-2": [
        ("FusedAdam", lambda: _ours(torch.float32, max_grad_norm=MAX_GRAD_NORM), None),
        ("torch: clip, fused step", lambda: peers.torch_clipped(parameters(GPT2)), 1.5),
    ],
    "Adam, bf16 with masters and clipping, GPT-2": [
        (
            "FusedAdam",
            lambda: _ours(torch.bfloat16, master_weights=True, max_grad_norm=MAX_GRAD_NORM),
            None,
        ),
        ("torch: copy, clip, fused step, copy", _torch_mastered, 2.0),
    ],
    "Adam, bf16 with stochastic rounding, GPT-2": [
        ("FusedAdam", lambda: _ours(torch.bfloat16), None),
        (
            "FusedAdam, rounding to nearest",
            lambda: _ours(torch.bfloat16, stochastic_rounding=False),
            1 / 1.25,
        ),
        (
            "torch fused, rounding to nearest",
            lambda: peers.torch_fused_adamw(parameters(GPT2, torch.bfloat16)),
            1.0,
        ),
        ("torchao, stochastic rounding", lambda: _torchao("_AdamW"), None),
    ],
    "Adam in 7 bytes with clipping, GPT-2": [
        (
            "FusedAdam",
            lambda: _ours(torch.bfloat16, **SEVEN_BYTES, max_grad_norm=MAX_GRAD_NORM),
            None,
        ),
        ("torch: copy, clip, fused step, copy", _torch_mastered, 3.0),
        (
            "FusedAdam with masters",
            lambda: _ours(torch.bfloat16, master_weights=True, max_grad_norm=MAX_GRAD_NORM),
            None,
        ),
    ],
    "Adam in 7 bytes against its bytes, GPT-2": [
        ("FusedAdam", lambda: _ours(torch.bfloat16, **SEVEN_BYTES), None),
        (
            "memory limit",
            lambda: peers.memory_limit(parameters(GPT2, torch.bfloat16), 3, torch.int8),
            0.8,
        ),
    ],
    "Adam in 7 bytes with AVX2, GPT-2": [
        ("FusedAdam", lambda: _with_avx2(_ours(torch.bfloat16, **SEVEN_BYTES)), None),
        (
            "FusedAdam with masters",
            lambda: _with_avx2(_ours(torch.bfloat16, master_weights=True)),
            1.2,
        ),
    ],
    "Adam in 7 bytes against other 8-bit optimizers, GPT-2": [
        ("FusedAdam", lambda: _ours(torch.bfloat16, **SEVEN_BYTES), None),
        (
            "bitsandbytes AdamW8bit",
            lambda: peers.bitsandbytes_adamw(parameters(GPT2, torch.bfloat16)),
            25.0,
        ),
        ("torchao AdamW8bit", lambda: _torchao("AdamW8bit"), 25.0),
    ],
}


def run(options: argparse.Namespace) -> Iterator[Result]:
    for title, rows in _CASES.items():
        if options.only in title:
            targets = {name: target for name, _, target in rows if target}
            yield compare(title, {name: make() for name, make, _ in rows}, options.rounds, targets)
