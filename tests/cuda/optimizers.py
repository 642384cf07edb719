"""Optimizers that reach every kernel, for tests that compare two runs bit by bit."""

import torch
from torch import bfloat16, float16, float32, float64

from .limits import CHUNK


def with_all_widths(kind, device, offset=0, one_group=False, lr=0.1, **options):
    """With clipping, and every encoding. The same values on every call."""
    generator = torch.Generator().manual_seed(0)

    def values(size, dtype):
        drawn = torch.randn(size, generator=generator)
        return torch.empty(offset + size, dtype=dtype, device=device)[offset:].copy_(drawn)

    def parameter(size, dtype, rows=()):
        param = torch.nn.Parameter(values(size, dtype).view(*rows, -1 if size else 0))
        param.grad = values(size, dtype).view_as(param)
        return param

    plain = [parameter(2 * CHUNK + 5, dtype) for dtype in (float32, bfloat16, float64)]
    mastered = [parameter(size, float16) for size in (CHUNK + 5, 0, 3)]
    encoded = [parameter(size, dtype) for size, dtype in [(CHUNK + 133, bfloat16), (70, float32)]]
    plain.append(parameter(35, float32, [5]))  # matrices, for Muon
    encoded.append(parameter(128 * 200, bfloat16, [128]))
    groups = [
        {"params": plain, "stochastic_rounding": True},
        {"params": mastered, "master_weights": True},
        {"params": encoded, "state_dtype": torch.int8, "extra_weight_bits": 8},
    ]
    options = {"weight_decay": 0.1, "max_grad_norm": 1.0, **options}
    return kind(plain + mastered if one_group else groups, lr, **options)


def everything(optimizer):
    """Copies of the parameters and their state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [value for param in params for value in optimizer.state[param].values()]
    return [tensor.detach().clone() for tensor in params + states]
