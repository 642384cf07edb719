"""Both routes give the same bits, so only this notices if DTensors take the slow one."""

import torch

from tests.support.training import SEVEN_BYTES
from torchops_ds.optim import FusedAdamW

from .training import make_model, shard, train


def route_of_shards():
    model = shard(make_model(torch.bfloat16))
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1.0, **SEVEN_BYTES)
    train(model, optimizer, [0])
    versions = [param._version for param in model.parameters()]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert all(p._version > old for p, old in zip(model.parameters(), versions, strict=True))
    return [each.name for each in profile.events() if each.name.startswith("deepspeed::")]


def test_dtensors_take_the_packed_route(two_ranks):
    assert (
        two_ranks.run(route_of_shards) == [["deepspeed::grad_norm", "deepspeed::_packed_step_"]] * 2
    )
