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
# Rank 16 on all seven projections of Llama 3 8B.
_PROJECTIONS = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
LORA_448: Shapes = [x for rows, columns in _PROJECTIONS for x in ((16, columns), (rows, 16))] * 32


def _unet() -> Shapes:
    """The way down of Stable Diffusion's, with an attention block at each of three levels."""
    shapes: list[tuple[int, ...]] = [(320, 4, 3, 3), (320,)]
    for before, width in [(320, 320), (320, 640), (640, 1280)]:
        shapes += [(before,)] * 2 + [(width, before, 3, 3), (width, 1280), (width, before, 1, 1)]
        shapes += [(width, width, 3, 3)] * 2 + [(width,)] * 12 + [(width, width, 1, 1)] * 2
        shapes += [(width, width)] * 2 + [(width, 768)] * 2
    return shapes


UNET = _unet()
CONVOLUTIONS: Shapes = [shape for shape in UNET if shape[2:] == (3, 3)]
# A layer of OLMoE with 16 of its experts, which transformers keeps in stacks.
EXPERTS: Shapes = [(16, 1024, 2048), (16, 2048, 512), (16, 2048), (2048, 2048), *[(2048,)] * 4]
# The convolutions of Whisper, wav2vec 2.0 and HiFi-GAN, and a Conformer's depthwise ones.
AUDIO: Shapes = [
    *[(1024, 80, 3), (1024, 1024, 3), (1500, 1024), (512, 1, 10), (1024, 64, 128)],
    *[(512, 512, 3), (512, 512, 2), (512, 256, 16), (512, 1, 31), (1024, 512, 1), (512,)] * 4,
    *[(256, 256, length) for length in (3, 7, 11)] * 6,
]


def parameters(
    shapes: Shapes,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    channels_last: bool = False,
) -> list[torch.nn.Parameter]:
    """Random parameters with random gradients."""

    def noise(shape: tuple[int, ...], spread: float) -> torch.Tensor:
        is_image = channels_last and len(shape) == 4
        layout = torch.channels_last if is_image else torch.contiguous_format
        empty = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        return empty.uniform_(-spread, spread)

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
