"""A small model whose shards are uneven or empty, and ways to train it and to read the result."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

MAX_GRAD_NORM = 0.05  # far below every norm met here, so that each step clips


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def world():
    return mesh(world=dist.get_world_size())


def make_model(dtype=torch.float32):
    """Of two ranks, the second has fewer rows of each layer, and none of the last."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1)]
    return nn.Sequential(*layers).to(dtype)


def shard(model, over=None):
    for module in (model[0], model):
        fully_shard(module, mesh=over or world())
    return model


def make_optimizer(kind, params, **options):
    """Two groups, as the norm must span them."""
    params = list(params)
    groups = [
        {"params": [param for param in params if param.dim() > 1], "weight_decay": 0.1},
        {"params": [param for param in params if param.dim() <= 1], "lr": 0.02},
    ]
    return kind(groups, **{"lr": 0.01, "max_grad_norm": MAX_GRAD_NORM, **options})


def loss_at(model, step, part=0, parts=1):
    """The loss on one of `parts` equal parts of this step's batch."""
    batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)).chunk(parts)[part]
    output = model(batch.to(next(model.parameters()).dtype))
    return (output.float() - batch.sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps, part=0, parts=1):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step, part, parts).backward()
        optimizer.step()
    return snapshot(optimizer)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def snapshot(optimizer):
    """Everything that a step changes, as whole tensors."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [{"param": param, **optimizer.state.get(param, {})} for param in params]
    return {
        "tensors": [{name: whole(state[name]) for name in sorted(state)} for state in states],
        "norm": getattr(optimizer, "last_grad_norm", None),
        "ratios": optimizer.get_lamb_coeffs() if hasattr(optimizer, "get_lamb_coeffs") else None,
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected, rtol):
    """An element whose terms cancelled may be off by a little of its tensor's largest."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, rtol)
        return
    measurable = isinstance(expected, torch.Tensor) and expected.numel() > 1
    atol = rtol / 10 * expected.nan_to_num().abs().max().item() if measurable else 0
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_ranks_match(results, expected, rtol=2e-5):
    """Ranks agree bit for bit; against `expected`, sums differ in their order."""
    for result in results:
        assert_same(result, results[0])
    assert_close(results[0], expected, rtol)
