"""Whole training runs under torch's engines equal the run of one process."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.training import OPTIMIZERS, each_optimizer_in_time
from torchops_ds.optim import FusedAdam, FusedLamb, FusedMuon, FusedSGD

from . import training
from .training import assert_ranks_match, make_model, make_optimizer, shard, train

STEPS = range(4)


def alone(kind, dtype=torch.float32, **options):
    model = make_model(dtype)
    result = train(model, make_optimizer(kind, model.parameters(), **options), STEPS)
    assert result["norm"] > 10 * training.MAX_GRAD_NORM
    return result


def split_batches(model, kind, **options):
    optimizer = make_optimizer(kind, model.parameters(), **options)
    return train(model, optimizer, STEPS, dist.get_rank(), dist.get_world_size())


def fsdp(kind):
    model = shard(make_model())
    rows = [len(param.to_local()) for param in model.parameters()]
    assert rows == [[4, 4, 3, 3, 1, 1], [3, 3, 2, 2, 0, 0]][dist.get_rank()]
    return split_batches(model, kind)


@each_optimizer_in_time
def test_fsdp2_with_uneven_and_empty_shards(two_ranks, kind):
    assert_ranks_match(two_ranks.run(fsdp, kind), alone(kind), rtol=1e-4)


def fsdp_in_mixed_precision(kind):
    """FSDP2's own way: float32 shards, gathered in bfloat16."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(make_model(), mesh=training.world(), mp_policy=policy)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
    return train(model, optimizer, STEPS)["tensors"]


def test_fsdp2_in_mixed_precision_follows_torchs_adamw(two_ranks):
    expected, _ = two_ranks.run(fsdp_in_mixed_precision, torch.optim.AdamW)
    assert_ranks_match(two_ranks.run(fsdp_in_mixed_precision, FusedAdam), expected)


def fsdp_with_masters(kind):
    """Each rank takes the whole batch, so that bfloat16 gradients are those of one process."""
    model = shard(make_model(torch.bfloat16))
    return train(model, make_optimizer(kind, model.parameters(), master_weights=True), STEPS)


@each_optimizer_in_time
def test_fsdp2_with_master_weights(two_ranks, kind):
    expected = alone(kind, torch.bfloat16, master_weights=True)
    assert expected["tensors"][0]["master_param"].dtype == torch.float32
    assert_ranks_match(two_ranks.run(fsdp_with_masters, kind), expected, rtol=1e-4)


def ddp(kind, dtype=torch.float32, **options):
    model = DistributedDataParallel(make_model(dtype), gradient_as_bucket_view=True)
    return split_batches(model, kind, **options)


@each_optimizer_in_time
def test_ddp(two_ranks, kind):
    assert_ranks_match(two_ranks.run(ddp, kind), alone(kind), rtol=1e-4)


@each_optimizer_in_time
def test_ddp_replicas_round_alike(two_ranks, kind):
    first, second = two_ranks.run(ddp, kind, torch.bfloat16)
    training.assert_same(first, second)
    nearest, _ = two_ranks.run(ddp, kind, torch.bfloat16, stochastic_rounding=False)
    assert not first["tensors"][0]["param"].equal(nearest["tensors"][0]["param"])


def hybrid(kind):
    return split_batches(shard(make_model(), training.mesh(replicas=2, shards=2)), kind)


@each_optimizer_in_time
def test_replicas_of_shards_are_counted_once(four_ranks, kind):
    assert_ranks_match(four_ranks.run(hybrid, kind), alone(kind), rtol=1e-4)


def wide_model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 10), torch.nn.Tanh(), torch.nn.Linear(10, 5)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(5, 1))


def fsdp_over_tensor_parallelism(kind):
    mesh = training.mesh(data=2, tensor=2)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(parallelize_module(wide_model(), mesh["tensor"], plan), mesh=mesh["data"])
    assert {param.device_mesh.ndim for param in model.parameters()} == {1, 2}
    optimizer = make_optimizer(kind, model.parameters())
    return train(model, optimizer, STEPS, mesh["data"].get_local_rank(), 2)


@each_optimizer_in_time
def test_fsdp2_over_tensor_parallelism(four_ranks, kind):
    model = wide_model()
    expected = train(model, make_optimizer(kind, model.parameters()), STEPS)
    assert_ranks_match(four_ranks.run(fsdp_over_tensor_parallelism, kind), expected, rtol=1e-4)


def compiled_fsdp(kind, backend, **options):
    model = shard(make_model())
    optimizer = make_optimizer(kind, model.parameters(), **options)
    torch.compiler.reset()
    optimizer.step = torch.compile(optimizer.step, fullgraph=True, backend=backend)
    return train(model, optimizer, STEPS, dist.get_rank(), 2)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        (FusedLamb, "aot_eager"),
        *(pytest.param(kind, "inductor", marks=pytest.mark.slow) for kind in OPTIMIZERS),
    ],
)
def test_a_compiled_step_under_fsdp2(two_ranks, kind, backend):
    assert_ranks_match(two_ranks.run(compiled_fsdp, kind, backend), alone(kind), rtol=1e-4)


def test_so_with_state_on_the_host(two_ranks):
    results = two_ranks.run(compiled_fsdp, FusedAdam, "aot_eager", cpu_offload=True)
    assert_ranks_match(results, alone(FusedAdam), rtol=1e-4)


def fsdp1(use_orig_params):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(make_model(), **options)
    for kind, max_grad_norm in ((FusedAdam, 1), (FusedLamb, 0), (FusedMuon, 0)):
        with pytest.raises(ValueError, match="got a parameter of FullyShardedDataParallel"):
            kind(model.parameters(), max_grad_norm=max_grad_norm)
    train(model, FusedAdam(model.parameters()), STEPS, dist.get_rank(), 2)
    return training.loss_at(model, 0).item()


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused_where_a_norm_would_cover_one_shard(two_ranks, use_orig_params):
    model = make_model()
    train(model, FusedAdam(model.parameters()), STEPS)
    expected = pytest.approx(training.loss_at(model, 0).item(), rel=1e-5)
    assert two_ranks.run(fsdp1, use_orig_params) == [expected, expected]


def scaled(kind, unscale):
    model, scaler = shard(make_model()), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = make_optimizer(kind, model.parameters())
    for step in (*STEPS, None):
        optimizer.zero_grad()
        scaler.scale(training.loss_at(model, step or 0, dist.get_rank(), 2)).backward()
        if step is None:
            before = training.snapshot(optimizer)
            if dist.get_rank() == 1:
                model[0].weight.grad.to_local()[0, 0] = torch.inf
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    training.assert_same(training.snapshot(optimizer)["tensors"], before["tensors"])
    assert scaler.get_scale() == 512
    return before


@each_optimizer_in_time
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_under_fsdp2(two_ranks, kind, unscale):
    assert_ranks_match(two_ranks.run(scaled, kind, unscale), alone(kind), rtol=1e-4)


def with_an_all_reduce_in_flight(hook_is_older):
    param, works = torch.nn.Parameter(torch.zeros(4)), []

    def add_the_hook():
        param.register_post_accumulate_grad_hook(
            lambda p: works.append(torch.distributed.all_reduce(p.grad, async_op=True))
        )

    if hook_is_older:
        add_the_hook()
    optimizer = FusedSGD([param], lr=1, cpu_offload=True, offload_gradients=True)
    if not hook_is_older:
        add_the_hook()
    time.sleep(0.2 * torch.distributed.get_rank())  # so that the first rank's cannot have ended
    (param * (1 + torch.distributed.get_rank())).sum().backward()
    works[0].wait()
    optimizer.step()
    return param.tolist()


@pytest.mark.parametrize("hook_is_older", [True, False])
def test_an_offloaded_gradient_that_a_hook_reduces(two_ranks, hook_is_older):
    assert two_ranks.run(with_an_all_reduce_in_flight, hook_is_older) == [[-3] * 4] * 2
