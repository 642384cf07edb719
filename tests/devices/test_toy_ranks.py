"""Offloading and the step inside backward, on ranks that each have a toy device of their own."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import Ranks
from tests.support import loops
from tests.support.steps import assert_same_bits
from tests.support.training import OPTIMIZERS, SEVEN_BYTES, Muon, Prodigy, holds_a_gradient
from torchops_ds._step import backward_pass
from torchops_ds.optim import FusedAdafactor, FusedAdagrad, FusedAdamW, FusedSGD

from .test_toy_gradients import OFFLOAD
from .test_toy_offload import late_copies

WAYS = {
    "offloaded": (OFFLOAD, False),
    "inside backward": ({}, True),
    "inside backward, on the host": ({"cpu_offload": True}, True),
    "both": (OFFLOAD, True),
}


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Ranks(2, "toyccl")) as ranks:
        yield ranks


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "placements") else tensor).detach().cpu()


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(33, 33), nn.Tanh()) for _ in range(3))
        self.head, self.checkpoints = nn.Linear(33, 1), checkpoints

    def forward(self, seed):
        generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
        x = torch.randn(4, 33, generator=generator).to("toy", self.head.weight.dtype)
        for block in self.blocks:
            x = loops.checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x).float().square().mean()


def sharded(dtype=torch.float32, **options):
    model = Net(**options).to("toy", dtype)
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


def trained(model, kind, options, in_backward, passes=1):
    """The weights, and whether any gradient had memory at the end of a pass."""
    optimizer, held = kind(model.parameters(), lr=0.01, **options), False
    with late_copies(), mock.patch.object(backward_pass, "_BYTES_AT_ONCE", 1), optimizer:
        for step in range(3):
            for part in range(1, passes):
                model(10 * step + part).backward()
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(10 * step).backward()
                held |= any(map(holds_a_gradient, model.parameters()))
            if not in_backward:
                optimizer.step(), optimizer.zero_grad()
        return [whole(param) for param in model.parameters()], held


def under_fsdp2(kind, way):
    options, in_backward = WAYS[way]
    model, twin = (sharded(torch.bfloat16, checkpoints=True) for _ in range(2))
    weights, held = trained(model, kind, {**SEVEN_BYTES, **options}, in_backward)
    store = {"cpu_offload": options.get("cpu_offload", False)}  # the CPU's kernels, or the portable
    assert_same_bits(weights, trained(twin, kind, {**SEVEN_BYTES, **store}, False)[0])
    return held, torch.ops.toy.has_context(1 - dist.get_rank())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_sharded_each_rule_gives_the_plain_bits_and_touches_no_other_device(ranks, kind, way):
    if kind is Prodigy and way != "offloaded":
        pytest.skip("it takes no step inside backward")
    assert ranks.run(under_fsdp2, kind, way) == [(False, False)] * 2


def accumulating_and_clipping_under_fsdp2(in_file):
    options = {"eps": 1e-4, "max_grad_norm": 0.1}
    ours = trained(sharded(), FusedAdamW, {**options, **OFFLOAD, "swap_dir": in_file}, False, 3)
    loops.assert_close(ours[0], trained(sharded(), FusedAdamW, options, False, 3)[0])
    return ours[1]


def test_sharded_with_accumulation_and_clipping(ranks, tmp_path):
    for folder in (None, tmp_path):
        assert ranks.run(accumulating_and_clipping_under_fsdp2, folder) == [False] * 2


def moved_and_copied_under_fsdp2(in_backward):
    model = sharded()
    optimizer = FusedSGD(model.parameters(), **OFFLOAD)
    for step in range(2):
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(step).backward()
            assert not any(map(holds_a_gradient, model.parameters()))
        assert whole(copy.deepcopy(model.head.weight)).equal(whole(model.head.weight))
        model.to("cpu").to("toy").zero_grad()


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_sharded_model_goes_to_the_host_and_back_and_still_offloads(ranks, in_backward):
    ranks.run(moved_and_copied_under_fsdp2, in_backward)


def under_ddp(way, as_views):
    def run(*way):
        model = DistributedDataParallel(Net().to("toy"), gradient_as_bucket_view=as_views)
        return model, trained(model, FusedSGD, *way, passes=2)[0]

    model, weights = run(*WAYS[way])
    loops.assert_close(weights, run({}, False)[1])
    if WAYS[way][1]:
        param = next(model.parameters())
        for use in (torch.norm, torch.zeros_like(param).copy_):
            with pytest.raises(RuntimeError, match="used and freed"):
                use(param.grad)


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_under_ddp(ranks, way, as_views):
    ranks.run(under_ddp, way, as_views)


def gradients_that_cross_under_ddp():
    def bytes_to_host(**options):
        model = DistributedDataParallel(Net().to("toy"))
        optimizer, before = FusedSGD(model.parameters(), **options), torch.ops.toy.bytes_to_host()
        with model.no_sync():
            model(0).backward()
        model(1).backward(), optimizer.step()
        return torch.ops.toy.bytes_to_host() - before

    return bytes_to_host(**OFFLOAD) - bytes_to_host(cpu_offload=True)


def test_under_ddp_each_gradient_crosses_to_the_host_once(ranks):
    assert ranks.run(gradients_that_cross_under_ddp) == [0, 0]


def _send_and_receive(grad):
    other, received = 1 - dist.get_rank(), torch.zeros(4).to("toy")
    for sender in range(2):
        dist.send(grad, other) if sender == dist.get_rank() else dist.recv(received, other)
    grad += received


def _receive_first(grad):
    other, own = 1 - dist.get_rank(), grad.clone()
    for work in (dist.irecv(grad.data, other), dist.isend(own, other)):
        work.wait()
    grad += own


SUMS = {
    "all_reduce": dist.all_reduce,
    "async": lambda grad: dist.all_reduce(grad.view(2, 2), async_op=True).wait(),
    "functional": lambda grad: grad.copy_(functional.all_reduce(grad, "sum", dist.group.WORLD)),
    "functional, in place": lambda grad: torch.ops._c10d_functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce_(grad, "sum", dist.group.WORLD.group_name)
    ),
    "send": _send_and_receive,
    "irecv": _receive_first,
}


def summed_by_hand(way):
    """The weights, and how many gradients are left on the device."""
    params = [nn.Parameter(torch.zeros(4).to("toy")) for _ in range(20)]
    optimizer = FusedSGD(params, lr=1, **OFFLOAD)
    before = torch.accelerator.memory_allocated()
    with late_copies():
        for param in params:
            (param * (1 + dist.get_rank())).sum().backward()
        for param in params:
            SUMS[way](param.grad)
        on_the_device = (torch.accelerator.memory_allocated() - before) // 16
        optimizer.step()
    return torch.cat(params).cpu().unique().tolist(), on_the_device < 5


@pytest.mark.parametrize("way", SUMS)
def test_a_collective_on_a_stand_in(ranks, way):
    assert ranks.run(summed_by_hand, way) == [([-3], True)] * 2


def replicas_after_a_save_on_one_rank(clears):
    model = DistributedDataParallel(Net().to("toy", torch.bfloat16))
    optimizer = FusedAdagrad(model.parameters(), lr=1e-4, extra_weight_bits=8)
    for step in range(4):
        if dist.get_rank() == 0:
            optimizer.state_dict()
        model(step).backward(), optimizer.step(), optimizer.zero_grad()
        if clears:
            optimizer.state.clear()
    return [whole(param) for param in model.parameters()]


@pytest.mark.parametrize("clears", [False, True])
def test_replicas_stay_equal_if_one_rank_alone_saves(ranks, clears):
    assert_same_bits(*ranks.run(replicas_after_a_save_on_one_rank, clears))


def from_a_full_state_dict(kind, folder, **options):
    def build():
        model = sharded(torch.bfloat16)
        return model, kind(model.parameters(), **SEVEN_BYTES, swap_dir=folder, **options)

    full, (model, optimizer), (twin, resumed) = {"full_state_dict": True}, build(), build()
    model(0).backward(), optimizer.step()
    how = {"options": state_dict.StateDictOptions(**full)}
    saved = state_dict.get_optimizer_state_dict(model, optimizer, **how)
    state_dict.set_optimizer_state_dict(twin, resumed, copy.deepcopy(saved), **how)
    loaded = state_dict.get_optimizer_state_dict(twin, resumed, **how)
    for name, state in saved["state"].items():
        assert_same_bits(
            *({k: v for k, v in x.items() if v != {}} for x in (loaded["state"][name], state))
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [(FusedAdamW, {}), (FusedAdafactor, {"beta1": 0.9}), (Muon, {"normuon_beta": 0.9})],
)
def test_a_full_state_dict_loads_into_a_file(ranks, tmp_path, kind, options):
    ranks.run(from_a_full_state_dict, kind, tmp_path, **options)


def a_cpu_tensor_in_a_collective():
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))


def test_the_group_refuses_cpu_tensors(ranks):
    ranks.run(a_cpu_tensor_in_a_collective)
