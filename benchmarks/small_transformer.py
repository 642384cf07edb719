"""A language model of bytes that trains from scratch in a minute, and its text."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch.nn import functional

_WIDTH, _HEADS, _LAYERS, _LENGTH, _BATCH, _HELD_OUT_ROWS = 96, 4, 2, 64, 8, 512


class SmallTransformer(torch.nn.Module):
    """It computes in float32 whatever its weights are, so runs differ by the optimizer alone."""

    def __init__(self) -> None:
        super().__init__()
        layer = [(3 * _WIDTH, _WIDTH), (_WIDTH, _WIDTH), (4 * _WIDTH, _WIDTH), (_WIDTH, 4 * _WIDTH)]
        shapes = [(256, _WIDTH), (_LENGTH, _WIDTH), *layer * _LAYERS, (256, _WIDTH)]
        self.matrices = torch.nn.ParameterList(0.02 * torch.randn(shape) for shape in shapes)
        self.gains = torch.nn.ParameterList(torch.ones(_WIDTH) for _ in range(2 * _LAYERS + 1))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss."""
        matrices, gains = ((x.float() for x in each) for each in (self.matrices, self.gains))

        def linear(x: torch.Tensor, normalized: bool = False) -> torch.Tensor:
            x = functional.layer_norm(x, (_WIDTH,), next(gains)) if normalized else x
            return functional.linear(x, next(matrices))

        x = functional.embedding(rows[:, :-1], next(matrices)) + next(matrices)
        for _ in range(_LAYERS):
            q, k, v = linear(x, True).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2))
            x = x + linear(functional.gelu(linear(x, True)))
        return functional.cross_entropy(linear(x, True).flatten(0, 1), rows[:, 1:].flatten())


def batches_and_held_out(seed: int) -> tuple[Iterator[torch.Tensor], torch.Tensor]:
    """Of the pages of Python's help(). Every seed holds out the same rows."""
    text = torch.tensor([*" ".join(" ".join(topics.values()).split()).encode()])
    rows = text[: len(text) // (_LENGTH + 1) * (_LENGTH + 1)].view(-1, _LENGTH + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    generator = torch.Generator().manual_seed(seed)

    def batches() -> Iterator[torch.Tensor]:
        while True:
            yield rows[torch.randint(_HELD_OUT_ROWS, len(rows), (_BATCH,), generator=generator)]

    return batches(), rows[:_HELD_OUT_ROWS]
