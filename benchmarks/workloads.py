"""The lists of tensors that optimizers are timed on."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import torch

Shapes = Sequence[tuple[int, ...]]


def _gpt2_small() -> Shapes:
    width = 768
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *([*norm, *attention, *norm, *mlp] * 12), *norm]


GPT2 = _gpt2_small()  # 148 tensors, 124M elements
GPT2_MATRICES = [shape for shape in GPT2[2:] if len(shape) == 2]  # 4 in each of 12 layers
_LLAMA_LAYER = [(2048,), (2048, 2048), (512, 2048)] * 2 + [(8192, 2048)] * 2 + [(2048, 8192)]
LLAMA_1B: Shapes = [(128256, 2048), *_LLAMA_LAYER * 16, (2048,)]
SMALL: Shapes = [(8, 768)] * 1000
TINY: Shapes = [(8,)] * 1000
# Rank 8 on the query and value projections of Llama 2 7B, as PEFT has it by default.
LORA: Shapes = [(8, 4096), (4096, 8)] * 2 * 32


def parameters(
    shapes: Shapes, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> list[torch.nn.Parameter]:
    """Random parameters with random gradients."""

    def noise(shape: tuple[int, ...], spread: float) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).uniform_(-spread, spread)

    params = [torch.nn.Parameter(noise(shape, 0.03)) for shape in shapes]
    for param in params:
        param.grad = noise(tuple(param.shape), 0.01)
    return params


@contextlib.contextmanager
def scattered_heap() -> Iterator[None]:
    """Tensor objects that are made inside fall into holes far apart, as in a long run."""
    filler = [torch.empty(1) for _ in range(400_000)]
    random.Random(0).shuffle(filler)
    del filler[:40_000]
    yield
