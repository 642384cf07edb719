"""A small regression, for rules whose course depends on real gradients."""

import torch
from torch import nn
from torch.func import functional_call


def model_in(dtype, device="cpu"):
    """A convolution in channels_last, and a head. The same weights on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(6, 40, 2), nn.Tanh(), nn.Flatten(), nn.Linear(40, 3))
    return model.to(memory_format=torch.channels_last).to(dtype).to(device)


def loss_on_batch(model, number):
    """On the CPU, and with 32 bits at least."""
    dtype = torch.promote_types(model[0].weight.dtype, torch.float32)
    x = torch.randn(32, 6, 2, 2, generator=torch.Generator().manual_seed(number)).to(dtype)
    weights = {name: param.cpu().to(dtype) for name, param in model.named_parameters()}
    return (functional_call(model, weights, x) - x[:, :3, 0, 0].sin()).square().mean()


def step_on_batch(model, optimizer, number):
    optimizer.zero_grad()
    loss_on_batch(model, number).backward()
    optimizer.step()


def weights_of(model):
    return [param.detach().cpu().clone() for param in model.parameters()]
