"""Offloading and the step inside backward, under DDP and FSDP2."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.training import (
    SEVEN_BYTES,
    Muon,
    each_optimizer_in_time,
    each_with_a_step_in_backward,
    holds_a_gradient,
)
from torchops_ds._step import backward_pass
from torchops_ds._stores import transfer
from torchops_ds._stores.host import HostStore
from torchops_ds.optim import FusedAdam, FusedAdamW, FusedLamb

from . import training
from .training import assert_ranks_match, assert_same, loss_at, make_model, make_optimizer, shard

ENGINES = {
    "ddp": DistributedDataParallel,
    "ddp with views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "fsdp2": shard,
}


def train(model, optimizer, inside, part=0, parts=1):
    """Each step adds to what an earlier pass has left."""
    for step in range(0, 6, 2):
        loss_at(model, step, part, parts).backward()
        loss = loss_at(model, step + 1, part, parts)
        if inside:
            with optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return training.snapshot(optimizer)


@mock.patch.object(backward_pass, "_BYTES_AT_ONCE", 100)
def on_a_rank(engine, kind, inside, **options):
    model = ENGINES[engine](make_model())
    optimizer = make_optimizer(kind, model.parameters(), **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = train(model, optimizer, inside, dist.get_rank(), dist.get_world_size())
    waited = any("as DDP may yet reduce them" in str(each.message) for each in said)
    assert waited == (inside and engine != "fsdp2")
    return result


def alone(kind, **options):
    model = make_model()
    return train(model, make_optimizer(kind, model.parameters(), **options), inside=False)


@each_with_a_step_in_backward
@pytest.mark.parametrize("engine", ENGINES)
def test_the_step_inside_backward_uses_the_reduced_gradients(two_ranks, kind, engine):
    results = two_ranks.run(on_a_rank, engine, kind, True, max_grad_norm=0, cpu_offload=True)
    assert_same(results, two_ranks.run(on_a_rank, engine, kind, False, max_grad_norm=0))
    assert_ranks_match(results, alone(kind, max_grad_norm=0), rtol=1e-4)


@mock.patch.object(backward_pass, "_BYTES_AT_ONCE", 1)
def with_a_layer_used_twice(inside):
    """Returns whether the last layer's gradient was there when the pass reached the input."""
    torch.manual_seed(0)
    first, twice, last = (torch.nn.Linear(6, 6) for _ in range(3))
    model = torch.nn.Sequential(first, twice, twice, last)
    for module in (first, twice, last, model):
        fully_shard(module, mesh=training.world())
    optimizer, held = make_optimizer(FusedAdam, model.parameters(), max_grad_norm=0), []
    weight = last.weight
    first.weight.register_post_accumulate_grad_hook(lambda _: held.append(holds_a_gradient(weight)))
    return train(model, optimizer, inside, dist.get_rank(), 2), held[-1]


def test_fsdp2_frees_gradients_on_the_way(two_ranks):
    (ours, held), (plain, kept) = (two_ranks.run(with_a_layer_used_twice, x)[0] for x in (1, 0))
    assert_same(ours, plain)
    assert kept and not held


def through_the_buffers(kind, **store):
    """The shards go through the buffers as a device's would, and through a checkpoint."""
    model = shard(make_model(torch.bfloat16))
    optimizer = make_optimizer(kind, model.parameters(), **SEVEN_BYTES, **store)
    asked = mock.Mock(side_effect=lambda task: not task.runs_on_the_device)
    away = mock.patch.object(HostStore, "lies_beside", return_value=False)
    with mock.patch.object(transfer, "_must_come", asked), away:
        training.train(model, optimizer, range(2), dist.get_rank(), 2)
        optimizer.zero_grad()
        saved = get_optimizer_state_dict(model, optimizer)
        optimizer = make_optimizer(kind, model.parameters(), **SEVEN_BYTES, **store)
        set_optimizer_state_dict(model, optimizer, saved)
        training.train(model, optimizer, range(2, 4), dist.get_rank(), 2)
    assert asked.called == bool(store)
    tensors = [{"p": param, **optimizer.state[param]} for param in model.parameters()]
    return [[getattr(x, "_local_tensor", x).detach() for x in each.values()] for each in tensors]


@each_optimizer_in_time
def test_offloading_under_fsdp2_with_clipping(two_ranks, kind):
    assert_same(
        two_ranks.run(through_the_buffers, kind, cpu_offload=True),
        two_ranks.run(through_the_buffers, kind),
    )


def accumulated(engine, kind, sync=True, **options):
    """Steps of three passes, clipped by torch's function unless the optimizer clips."""
    model, part, parts = make_model(), 0, 1
    if engine:
        model, part, parts = ENGINES[engine](model), dist.get_rank(), 2
    groups = make_optimizer(FusedAdam, model.parameters()).param_groups
    optimizer = kind([{"params": g["params"], "lr": g["lr"]} for g in groups], **options)
    for step in range(0, 9, 3):
        for number in range(3):
            syncs = sync or number == 2
            if engine == "fsdp2":
                model.set_requires_gradient_sync(syncs)
            with contextlib.nullcontext() if syncs or engine == "fsdp2" else model.no_sync():
                loss_at(model, step + number, part, parts).backward()
        if options.get("offload_gradients"):  # DDP owns its gradients
            assert {*map(holds_a_gradient, model.parameters())} == {engine != "fsdp2"}
        if "max_grad_norm" not in options:
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return [training.whole(param) for param in model.parameters()]


OFFLOAD = {"cpu_offload": True, "offload_gradients": True}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": training.MAX_GRAD_NORM}], ids=len)
def test_offloaded_gradients_give_torchs_weights(two_ranks, engine, sync, clipping):
    results = two_ranks.run(accumulated, engine, FusedAdamW, sync, **OFFLOAD, **clipping)
    assert_ranks_match(results, accumulated(None, torch.optim.AdamW), rtol=1e-4)


@pytest.mark.parametrize("kind", [FusedLamb, Muon])
def test_and_those_of_a_plain_step_for_rules_of_several_stages(two_ranks, kind):
    results = two_ranks.run(accumulated, "fsdp2", kind, **OFFLOAD)
    assert_same(results, two_ranks.run(accumulated, "fsdp2", kind))


def reduced_by_hand():
    optimizer = FusedAdam([param := torch.nn.Parameter(torch.ones(3))], **OFFLOAD)
    (param * (dist.get_rank() + 1)).sum().backward()
    dist.all_reduce(param.grad)
    with optimizer:
        return param.grad.tolist()


def test_a_collective_on_an_offloaded_gradient_reaches_it(two_ranks):
    assert two_ranks.run(reduced_by_hand) == [[3, 3, 3]] * 2


def saved_in_float32(folder):
    """The recipe of docs/frameworks.md."""
    from transformers import AutoModelForCausalLM, GPT2Config

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fully_shard(model, mesh=training.world())
    optimizer = FusedAdamW(model.parameters(), **SEVEN_BYTES, **OFFLOAD)
    model(tokens := torch.tensor([[1, 2, 3]]), labels=tokens).loss.backward()
    optimizer.step()
    weights = optimizer.fp32_state_dict(model, on_cpu=True)
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32)
        whole.load_state_dict(weights)
        whole.save_pretrained(folder)
        assert_same(AutoModelForCausalLM.from_pretrained(folder).state_dict(), weights)
    return all(not x.equal(x.bfloat16().float()) for x in weights.values())


def test_a_float32_model_through_save_pretrained_under_fsdp2(two_ranks, tmp_path):
    assert two_ranks.run(saved_in_float32, tmp_path) == [True, True]
