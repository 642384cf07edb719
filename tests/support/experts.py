"""A small mixture of experts, stored as transformers stores one, and torch's way to train it."""

import torch
from torch import nn

EXPERTS, WIDTH = 3, 8


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up_proj = nn.Parameter(torch.randn(EXPERTS, 3 * WIDTH, WIDTH) / 3)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, 3 * WIDTH) / 5)

    def forward(self, x):
        hidden = torch.einsum("tw,ehw->teh", x, self.up_proj).tanh()
        return torch.einsum("teh,ewh,te->tw", hidden, self.down_proj, self.router(x).softmax(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(11, WIDTH), nn.LayerNorm(WIDTH)
        self.experts, self.head = Experts(), nn.Linear(WIDTH, 11)

    def forward(self, step):
        """The loss."""
        tokens = torch.randint(11, (2, 64), generator=torch.Generator().manual_seed(step))
        x = self.embedding(tokens[0].to(self.head.weight.device))
        return nn.functional.cross_entropy(
            self.head(self.norm(x + self.experts(x))), tokens[1].to(x.device)
        )


def train(model, optimizers, steps):
    for step in steps:
        model.zero_grad()
        model(step).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model
