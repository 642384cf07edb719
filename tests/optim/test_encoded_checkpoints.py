"""Checkpoints with 8-bit state and extra bits, and their way to and from float state."""

import copy
import io

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    SEVEN_BYTES,
    each_optimizer,
    ones,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from torchops_ds._conformance import formats
from torchops_ds.optim import FusedAdagrad, FusedAdam

from .test_encoded_training import assorted

MOMENTS = ("exp_avg", "exp_avg_sq")


def layer(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.nn.Conv2d(30, 300, 3).to(device, dtype, memory_format=torch.channels_last)


def decoded(state, name):
    return formats.decode(state[f"{name}_codes"].cpu(), state[f"{name}_scales"].cpu())


@each_optimizer
def test_resuming_is_exact(device, make):
    straight, resumed = train(assorted(make, device), range(2)), assorted(make, device)
    resumed.load_state_dict(through_a_file(straight))
    for ours, theirs in zip(params_of(resumed), params_of(straight), strict=True):
        ours.copy_(theirs)
    assert_same_bits(snapshot(train(resumed, [2, 3])), snapshot(train(straight, [2, 3])))


@pytest.mark.parametrize("size", [(1_000_000,), (125_000, 8)])
def test_a_checkpoint_is_as_small_as_the_state(size):
    file = io.BytesIO()
    torch.save(
        train(FusedAdam(ones("cpu", 1, torch.bfloat16, size), **SEVEN_BYTES), [0]).state_dict(),
        file,
    )
    assert 3.01 < file.tell() / 1e6 < 3.03


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return (
        torch.tensor([0] + [e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max()
    )


@pytest.mark.parametrize("work", ["first step", "load", "load of float state"])
def test_the_peak_is_the_state(work):
    params = ones("cpu", 1, torch.bfloat16, 4_000_000)
    options = SEVEN_BYTES if work == "load" else {"master_weights": True}
    saved = train(FusedAdam(params, **options), [0]).state_dict()
    optimizer = FusedAdam(params, **SEVEN_BYTES, keep_options=True)
    peak = peak_bytes(
        optimizer.step if work == "first step" else lambda: optimizer.load_state_dict(saved)
    )
    assert 3.01 * 4e6 < peak < 3.02 * 4e6 + {"first step": 2 << 20, "load": 0}.get(work, 4 << 20)


def test_a_run_starts_from_adamw_and_is_handed_back(device):
    model = layer(device, torch.float32)
    adamw = train(torch.optim.AdamW(model.parameters()), range(3))
    saved, weights = through_a_file(adamw), model.state_dict()
    ours = FusedAdam(model.bfloat16().parameters(), **SEVEN_BYTES, keep_options=True)
    ours.set_master_weights(model, weights)
    ours.load_state_dict(saved)
    torch.testing.assert_close(ours.fp32_state_dict(model), weights, rtol=2**-15, atol=0)
    for name in MOMENTS:
        found = [ours.state[model.weight][name + end].cpu() for end in ("_codes", "_scales")]
        nearest = formats.rounded(saved["state"][0][name], 3, 0.5)
        assert_same_bits(found, [*formats.encode(nearest.contiguous(), found[0].dtype)])

    train(ours, [3])
    wide = layer(device, torch.float32)
    wide.load_state_dict(ours.fp32_state_dict(model))
    between, adamw = (
        FusedAdam(wide.parameters(), keep_options=True),
        torch.optim.AdamW(wide.parameters()),
    )
    between.load_state_dict(through_a_file(ours))
    adamw.load_state_dict(between.state_dict())
    assert adamw.state[wide.weight].keys() == {"step", *MOMENTS}
    for name in MOMENTS:
        assert_same_bits(
            adamw.state[wide.weight][name].double(), decoded(ours.state[model.weight], name)
        )
    assert train(adamw, [4]).state[wide.weight]["step"] == 5


def test_adamw_cannot_mistake_codes_for_moments():
    params = ones("cpu")
    adamw = torch.optim.AdamW(params)
    adamw.load_state_dict(train(FusedAdam(params, state_dtype=torch.int8), [0]).state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        adamw.step()


LOW_BITS = [{"master_weights": True}, {"extra_weight_bits": 8}, {"extra_weight_bits": 16}]


@pytest.mark.parametrize("before", LOW_BITS, ids=str)
@pytest.mark.parametrize("after", LOW_BITS, ids=str)
def test_masters_and_extra_bits_convert(device, before, after):
    model = layer(device)
    old = train(FusedAdam(model.parameters(), **before), range(2))
    new = FusedAdam(model.parameters(), **after, keep_options=True)
    new.load_state_dict(through_a_file(old))
    rtol = 2**-15 if 8 in after.values() else 2**-23
    torch.testing.assert_close(
        new.fp32_state_dict(model), old.fp32_state_dict(model), rtol=rtol, atol=0
    )
    assert len(new.state[model.weight]) == 4


def test_options_that_change_in_a_run_convert_the_state(device):
    model = layer(device)
    changed, loaded = (
        FusedAdam(m.parameters(), master_weights=True) for m in (model, copy.deepcopy(model))
    )
    saved = through_a_file(train(loaded, [0]))
    train(changed, [0]).param_groups[0].update(SEVEN_BYTES, master_weights=False)
    loaded = FusedAdam(params_of(loaded), **SEVEN_BYTES, keep_options=True)
    loaded.load_state_dict(saved)
    assert_same_bits(snapshot(train(changed, [1])), snapshot(train(loaded, [1])))


def test_adagrads_first_value_is_encoded(device):
    (param,) = ones(device, size=300)
    param.grad.zero_()
    optimizer = FusedAdagrad([param], initial_accumulator_value=0.375, state_dtype=torch.int8)
    optimizer.step()
    assert decoded(optimizer.state[param], "sum").tolist() == [0.375] * 300


def test_the_new_option_is_written_only_where_it_is_set():
    plain, extra = (
        FusedAdam(ones("cpu", 1, torch.bfloat16), extra_weight_bits=bits) for bits in (0, 8)
    )
    (without,), (group,) = (each.state_dict()["param_groups"] for each in (plain, extra))
    assert group == {**without, "extra_weight_bits": 8, "format_version": 2}
    assert without["format_version"] == 1 and "extra_weight_bits" not in without
    with pytest.warns(UserWarning, match="turn off extra_weight_bits=8.*keep_options"):
        extra.load_state_dict(train(plain, [0]).state_dict())
    assert extra.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("exp_avg_scales", lambda x: None, r"uint8 of shape \[300\] or \[3\], got NoneType"),
        ("exp_avg_scales", lambda x: x[1:], r"got uint8 of shape \[2\]"),
        ("exp_avg_codes", lambda x: x.float(), "a tensor of int8"),
        ("exp_avg_sq_codes", lambda x: x.char(), "a tensor of uint8"),
        ("extra_8_bits", lambda x: x.short(), "a tensor of int8"),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, spoil, message):
    optimizer = train(FusedAdam(ones("cpu", 1, torch.bfloat16, 300), **SEVEN_BYTES), [0])
    saved, before = through_a_file(optimizer), snapshot(optimizer)
    saved["state"][0][name] = spoil(saved["state"][0][name])
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)
