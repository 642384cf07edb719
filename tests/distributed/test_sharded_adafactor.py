"""Adafactor on DTensors equals Adafactor in one process."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from torchops_ds.optim import FusedAdafactor

from . import training

SHAPES = [(7, 6), (1, 5), (9, 3, 2), (5,), (1,), (6, 1), (0, 4)]


def stepped(placements=None, sizes=None, **options):
    torch.manual_seed(0)

    def noise(shape):
        whole = torch.randn(shape)
        if placements is None:
            return whole
        here = [Shard(0) if len(shape) == 1 and p.is_shard() else p for p in placements]
        return distribute_tensor(whole, training.mesh(**sizes), here, src_data_rank=None)

    params = [torch.nn.Parameter(noise(shape)) for shape in SHAPES]
    optimizer = FusedAdafactor(params, lr=0.3, weight_decay=0.1, max_grad_norm=2.0, **options)
    for step in range(4):
        for param in params:
            param.grad = noise(param.shape) * (torch.inf if step == 2 else 1)
        optimizer.step()
    assert optimizer.skipped_steps == 1
    return training.snapshot(optimizer)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"beta1": 0.9, "relative_step": False, "cpu_offload": True}], ids=str
)
def test_uneven_and_empty_shards(two_ranks, placement, options):
    results = two_ranks.run(stepped, [placement], {"world": 2}, **options)
    training.assert_ranks_match(results, stepped(**options))


@pytest.mark.parametrize("first", [Replicate(), Shard(0), Shard(1)], ids=str)
def test_a_mesh_of_two_dimensions(four_ranks, first):
    results = four_ranks.run(stepped, [first, Shard(0)], {"outer": 2, "inner": 2})
    training.assert_ranks_match(results, stepped())


def all_reduces_of_a_step(max_grad_norm):
    def ones(shape):
        return distribute_tensor(torch.ones(shape), training.mesh(world=2), [Shard(0)])

    params = [torch.nn.Parameter(ones(shape)) for shape in SHAPES]
    for param in params:
        param.grad = ones(param.shape)
    optimizer = FusedAdafactor([{"params": [p]} for p in params], max_grad_norm=max_grad_norm)
    with torch.profiler.profile() as profile:  # a dispatch mode would see one opaque op
        optimizer.step()
    return sum(event.name == "gloo:all_reduce" for event in profile.events())


def test_the_all_reduces_that_the_docs_count(two_ranks):
    assert [two_ranks.run(all_reduces_of_a_step, limit)[0] for limit in (0, 1)] == [4, 5]
