"""An optimizer with its state in a file and one without, that are given the same work."""

import torch

from torchops_ds._stores.ring import SMALLEST_BUDGET as SMALLEST
from torchops_ds.optim import FusedAdam, SwappedAdam


def mixed_params(dtype=torch.float32, device="cpu"):
    """Of every layout, and several times larger than the smallest budget."""
    generator = torch.Generator().manual_seed(1)

    def values(*shape):
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    tensors = [
        values(40_001),
        values(7),
        values(130, 101),  # gets a transposed gradient
        values(9, 31, 5, 11).permute(0, 3, 1, 2),
        values(3, 20_000)[:, ::2],
        values(0, 3),
        values(),
    ]
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def _groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "weight_decay": 0.2}]


class Twins:
    def __init__(self, directory, make=mixed_params, budget=SMALLEST, kind=None, **options):
        self.params, self.fused_params = make(), make()
        self.fused = (kind or FusedAdam)(_groups(self.fused_params), lr=0.01, **options)
        self.swapped = (kind or SwappedAdam)(
            _groups(self.params), lr=0.01, swap_dir=directory, buffer_bytes=budget, **options
        )

    @property
    def optimizers(self):
        return self.fused, self.swapped

    def give_gradients(self, without=()):
        for index, (ours, theirs) in enumerate(zip(self.params, self.fused_params, strict=True)):
            grad = torch.randn(101, 130).t() if index == 2 else torch.randn(ours.shape)
            ours.grad = theirs.grad = None if index in without else grad.to(ours)

    def step(self, without=(), swapped_step=None):
        self.give_gradients(without)
        self.fused.step()
        (swapped_step or self.swapped.step)()
        self.check()

    def each(self, action, *arguments):
        action(self.fused, self.fused_params, *arguments)
        action(self.swapped, self.params, *arguments)
        self.check()

    def check(self):
        ours = self.params, self.swapped.state_dict()["state"]
        theirs = self.fused_params, self.fused.state_dict()["state"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
