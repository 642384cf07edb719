"""Training steps of a model whose weights are twice the memory that the process may take."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from torchops_ds.integrations import offload_weights
from torchops_ds.optim import FusedAdamW

from .harness import Contender, Result, compare
from .peers import SEVEN_BYTES
from .weights_on_host import Block

TITLE = "offload_weights, in half the memory of the weights"
_ON_A_GPU, _IN_A_REHEARSAL = (2000, 5500, 2048), (20, 55, 8)
"""The blocks' two widths, and the tokens of a step."""
_DEPTH, _MOST_ROUNDS = 40, 5


class _CheckpointedBlock(Block):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


@contextlib.contextmanager
def _at_most(allowed: int) -> Iterator[None]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def measure(device: str, rounds: int) -> Result:
    width, hidden, tokens = _IN_A_REHEARSAL if device == "cpu" else _ON_A_GPU
    allowed = _DEPTH * 3 * width * hidden  # a byte for each weight of two

    def contender(make: Callable[[Any], torch.optim.Optimizer]) -> Contender:
        blocks = (_CheckpointedBlock(width, hidden) for _ in range(_DEPTH))
        model = offload_weights(torch.nn.Sequential(*blocks), device)
        optimizer = make(model.parameters())
        batch = torch.randn(tokens, width).to(device, torch.bfloat16)

        def step() -> None:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    with contextlib.nullcontext() if device == "cpu" else _at_most(allowed):
        contenders = {
            "FusedAdamW, 7 bytes": contender(lambda p: FusedAdamW(p, 1e-5, **SEVEN_BYTES)),
            "torch AdamW(fused=True)": contender(lambda p: torch.optim.AdamW(p, 1e-5, fused=True)),
        }
        settle = torch.get_device_module(device).synchronize
        result = compare(TITLE, contenders, min(rounds, _MOST_ROUNDS), {}, settle)
    torch.distributed.destroy_process_group()
    for name, samples in result.samples.items():
        result.notes.append(f"{name}: {tokens / statistics.median(samples):,.0f} tokens a second")
    return result
