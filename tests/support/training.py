"""One table of the optimizer classes, and small things to train with them."""

import io

import pytest
import torch

from torchops_ds._conformance import reference
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion

REFERENCES = {FusedAdam: reference.adam, FusedLion: reference.lion, FusedLamb: reference.lamb}
MODES = {
    "float32": (torch.float32, {}),
    "float16": (torch.float16, {}),
    "float32_state": (torch.bfloat16, {"state_dtype": torch.float32}),
    "masters": (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
}
"""The parameters' dtype, and the optimizer's options."""

each_optimizer = pytest.mark.parametrize("make", REFERENCES, ids=lambda make: make.__name__)
each_mode = pytest.mark.parametrize("mode", MODES)


def ones(device, count=1, dtype=torch.float32, size=5):
    """Parameters of 1 with gradients of 1."""
    params = [torch.ones(size, dtype=dtype, device=device).requires_grad_() for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def parameters(device, dtype=torch.float32):
    """The same values on every call."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in [(9, 37), (70,), (3,), ()]]
    return [torch.nn.Parameter(value.to(dtype).to(device)) for value in values]


def two_groups(params):
    return [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "lr": 0.03}]


def build(make, mode, device, **options):
    dtype, mode_options = MODES[mode]
    return make(two_groups(parameters(device, dtype)), lr=0.01, **{**mode_options, **options})


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)


def train(optimizer, seeds, step=None):
    for seed in seeds:
        give_grads(params_of(optimizer), seed)
        (step or optimizer.step)()
    return optimizer


def snapshot(optimizer):
    """Copies of each parameter and its state."""
    return [
        {key: value.detach().clone() for key, value in {"p": p, **optimizer.state[p]}.items()}
        for p in params_of(optimizer)
    ]


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)
