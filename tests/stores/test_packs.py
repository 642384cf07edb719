"""State in memory lies in a few flat buffers, and behaves as separate tensors would."""

import gc
import io

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import build, each_optimizer, ones, snapshot, train
from tests.swap.support import MIB, status_kib
from torchops_ds._stores import memory
from torchops_ds.optim import FusedAdam


def packs(optimizer):
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return {optimizer._context.store.locate(tensor).pack for tensor in tensors}


@each_optimizer
def test_counts_and_states_take_one_buffer_each(device, make):
    optimizer = train(build(make, "masters", device), [0])
    assert len(packs(optimizer)) == 2
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(packs(optimizer)) == 2


def test_a_buffer_has_a_largest_size(device, monkeypatch):
    monkeypatch.setattr(memory, "_LARGEST_PACK", 10_000)
    optimizer = train(FusedAdam(ones(device, 4, size=1000) + ones(device, size=5000)), [0])
    assert sorted(pack.size for pack in packs(optimizer))[1:] == [8064] * 4 + [20_032] * 2


def test_saving_one_tensor_saves_no_others(device):
    params = ones(device, 50, size=1000)
    optimizer, file = train(FusedAdam(params), [0]), io.BytesIO()
    torch.save(optimizer.state[params[7]]["exp_avg"], file)
    assert 4000 < len(file.getvalue()) < 8000


@pytest.mark.parametrize("how", ["pop", "replace", "rebind"])
def test_the_room_of_dropped_state_is_given_back(device, how):
    params, twins = ones(device, 10, size=1000), ones(device, 10, size=1000)
    optimizer, twin = train(FusedAdam(params), [0]), train(FusedAdam(twins), [0])
    held = optimizer.state[params[0]]["exp_avg"]
    for param in params[1:]:
        for name, tensor in list(optimizer.state[param].items()):
            if how == "rebind":
                tensor.data = tensor.clone()
            else:
                optimizer.state[param][name] = tensor.clone()
        if how == "pop":
            del optimizer.state[param]
            param.grad = None
    del tensor
    optimizer.step()
    assert optimizer._context.store.locate(held).pack.size == 8064
    assert optimizer.state[params[0]]["exp_avg"] is held
    twin.step()
    assert_same_bits(snapshot(optimizer)[0], snapshot(twin)[0])


def test_clearing_the_state_frees_it_at_once():
    optimizer = FusedAdam(ones("cpu", 8, size=MIB))
    optimizer.step()
    gc.collect()
    before = status_kib("RssAnon")
    optimizer.state.clear()
    assert before - status_kib("RssAnon") > 60 * 1024


def test_state_goes_to_the_host_and_back(device):
    ours, twin = (train(build(FusedAdam, "masters", device), [0]) for _ in range(2))
    for where in ("cpu", device):
        for state in ours.state.values():
            state.update({name: tensor.to(where, copy=True) for name, tensor in state.items()})
    assert_same_bits(snapshot(train(ours, [1])), snapshot(train(twin, [1])))
