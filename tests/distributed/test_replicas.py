"""With no seed given, replicas draw the same random bits, however each rank has seeded torch."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.support.training import SEVEN_BYTES
from torchops_ds.optim import FusedAdam

from .training import assert_same, loss_at, make_model, mesh, shard, snapshot, train, whole

each_mode = pytest.mark.parametrize("options", [{}, SEVEN_BYTES], ids=["bfloat16", "seven bytes"])


def under_ddp(options, with_a_part_of_its_own):
    """The optimizer is built before DDP has made the weights alike."""
    model = make_model(torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    torch.nn.init.normal_(model[0].weight)
    own = [torch.randn(9).bfloat16().requires_grad_()] if with_a_part_of_its_own else []
    optimizer = FusedAdam([*model.parameters(), *own], **options)
    train(DistributedDataParallel(model), optimizer, range(5), dist.get_rank(), 2)
    return snapshot(optimizer)["tensors"][:6]


@each_mode
@pytest.mark.parametrize("with_a_part_of_its_own", [False, True])
def test_under_ddp(two_ranks, options, with_a_part_of_its_own):
    assert_same(*two_ranks.run(under_ddp, options, with_a_part_of_its_own))


def sharded(options, **sizes):
    """Every rank sees the whole batch, so that the gradients do not depend on the mesh."""
    model = shard(make_model(torch.bfloat16), mesh(**sizes))
    train(model, optimizer := FusedAdam(model.parameters(), **options), range(5))
    weights = [whole(weight) for weight in optimizer.fp32_state_dict(model).values()]
    return weights, optimizer.param_groups[0]["rounding_seed"]


@pytest.mark.parametrize("options", [{}, {"extra_weight_bits": 8}], ids=str)
def test_shards_and_their_replicas_draw_the_bits_of_one_rank(one_rank, four_ranks, options):
    (expected,) = one_rank.run(sharded, options, world=1)
    assert_same(four_ranks.run(sharded, options, replicas=2, shards=2), [expected] * 4)


def seeds_under_zero():
    model, seeds = make_model(torch.bfloat16), []
    for _ in range(2):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), FusedAdam, lr=0.1)
        for step in range(2):
            loss_at(model, step).backward()
            optimizer.step()
            seeds.append(optimizer.optim.param_groups[0]["rounding_seed"])
    return seeds


def test_zero_redundancy_keeps_a_seed_and_takes_another_when_built_anew(two_ranks):
    first, other = two_ranks.run(seeds_under_zero)
    assert first == other and first[0] == first[1] != first[2] == first[3]
