"""Prodigy, Schedule-Free and the average of the weights under FSDP2."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

from torchops_ds.optim import FusedAdamW, FusedAdamWScheduleFree, FusedEMA, FusedProdigy

from .test_checkpoints import restore, state_of
from .training import assert_close, assert_same, loss_at, make_model, shard, whole, world


def steps(model, optimizer, numbers):
    for number in numbers:
        optimizer.zero_grad()
        loss_at(model, number).backward()
        optimizer.step()
    return [whole(param) for param in model.parameters()]


def model_for(sharded, dtype=torch.float32):
    return shard(make_model(dtype)) if sharded else make_model(dtype)


def prodigy(sharded, period, save=None, load=None):
    model = model_for(sharded)
    optimizer = FusedProdigy(model.parameters(), d0=1e-3, slice_p=period, max_grad_norm=1.0)
    if load is None:
        steps(model, optimizer, range(6))
    else:
        dcp.load(state := state_of(model, optimizer), checkpoint_id=load)
        restore(model, optimizer, state)
    if save is not None:
        dcp.save(state_of(model, optimizer), checkpoint_id=save)
    return [steps(model, optimizer, range(6, 12)), optimizer.param_groups[0]["d"]]


@pytest.mark.parametrize("period", [1, 4, 11])
def test_prodigys_sums_span_the_ranks_and_resume_at_any_world_size(
    one_rank, two_ranks, tmp_path, period
):
    expected = prodigy(False, period)
    assert expected[1] > 5e-3
    for result in two_ranks.run(prodigy, True, period, save=tmp_path):
        assert_close(result, expected, rtol=1e-3)
    for ranks, sharded in [(two_ranks, True), (one_rank, True), (one_rank, False)]:
        assert_close(ranks.run(prodigy, sharded, period, load=tmp_path)[0], expected, rtol=1e-3)


def samples_of_columns():
    param = torch.nn.Parameter(distribute_tensor(torch.ones(4, 4), world(), [Shard(1)]))
    with pytest.raises(ValueError, match="slice_p: expected 1 with such shards"):
        FusedProdigy([param], slice_p=3)


def test_samples_of_other_shards_than_rows_are_refused(two_ranks):
    two_ranks.run(samples_of_columns)


def schedule_free(sharded):
    model = model_for(sharded)
    optimizer, losses = FusedAdamWScheduleFree(model.parameters(), 0.05), []
    for first in (0, 5):
        optimizer.train()
        steps(model, optimizer, range(first, first + 5))
        with torch.no_grad():  # FSDP2 keeps the root's weights gathered after this
            losses.append(loss_at(model, 99))
            optimizer.eval()
            losses.append(loss_at(model, 99))
    return losses


def test_each_mode_of_schedule_free_reaches_the_forward_pass(two_ranks):
    for result in two_ranks.run(schedule_free, True):
        assert_close(result, schedule_free(False), rtol=1e-5)


def averaged(sharded, save=None, load=None, **store):
    model = model_for(sharded, torch.bfloat16)
    optimizer = FusedAdamW(model.parameters(), 0.05, rounding_seed=0, extra_weight_bits=8)
    ema = FusedEMA(model.parameters(), 0.7, **store)
    if load is not None:
        dcp.load(state := ema.state_dict(), checkpoint_id=load)
        ema.load_state_dict(state)
        return ema.fp32_state_dict(model, on_cpu=True)
    for number in range(4):
        steps(model, optimizer, [number])
        ema.update()
    if save is not None:
        dcp.save(ema.state_dict(), checkpoint_id=save)
    with torch.no_grad():
        losses = [loss_at(model, 99)]
        with ema.applied():
            losses.append(loss_at(model, 99))
        losses.append(loss_at(model, 99))
    assert losses[0] == losses[2] != losses[1]
    return ema.fp32_state_dict(model, on_cpu=True)


@pytest.mark.parametrize("store", ["cpu_offload", "swap_dir", None])
def test_a_sharded_average_has_the_bits_of_a_whole_one(one_rank, two_ranks, tmp_path, store):
    options = {store: store == "cpu_offload" or tmp_path / "swap"} if store else {}
    expected, folder = averaged(False), tmp_path / "saved"
    assert_same(two_ranks.run(averaged, True, save=folder, **options)[1], expected)
    for ranks, sharded in [(two_ranks, True), (one_rank, False)]:
        assert_same(ranks.run(averaged, sharded, load=folder, **options)[0], expected)
