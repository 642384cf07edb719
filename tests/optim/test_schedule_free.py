"""FusedAdamWScheduleFree against its authors' package, and its two modes."""

import copy
import math

import pytest
import schedulefree
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    MODES,
    SEVEN_BYTES,
    compiled,
    each_mode,
    ones,
    snapshot,
    through_a_file,
    train,
)
from tests.support.two_layers import loss_on_batch, model_in, step_on_batch, weights_of
from torchops_ds.optim import FusedAdamWScheduleFree

AUTHORS = schedulefree.AdamWScheduleFree


def run(model, optimizer, numbers):
    optimizer.train()
    for number in numbers:
        step_on_batch(model, optimizer, number)
    return optimizer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-3},
        {"lr": 0.02, "warmup_steps": 9},
        {"lr": 0.02, "warmup_steps": 5, "r": 0.5, "weight_lr_power": 0.0},
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-6)])
def test_it_follows_schedulefree(device, options, dtype, tolerance):
    seen = []
    for kind, model in [
        (FusedAdamWScheduleFree, model_in(dtype, device)),
        (AUTHORS, model_in(dtype)),
    ]:
        optimizer = kind(model.parameters(), **options)
        seen.append([])
        for first in (0, 10, 20):
            model[0].bias.requires_grad_(first != 10)
            optimizer.param_groups[0]["lr"] *= 0.7
            run(model, optimizer, range(first, first + 10))
            seen[-1] += weights_of(model)
            optimizer.eval()
            seen[-1] += weights_of(model)
        seen[-1] += [float(optimizer.param_groups[0][key]) for key in ("k", "scheduled_lr")]
    torch.testing.assert_close(*seen, rtol=0, atol=tolerance)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("is_the_model_first", [True, False])
def test_it_goes_on_from_a_checkpoint_of_schedulefree(mode, is_the_model_first):
    theirs, ours = model_in(torch.float64), model_in(torch.float64)
    authors = run(theirs, AUTHORS(theirs.parameters(), 0.02, warmup_steps=15), range(10))
    getattr(authors, mode)()
    optimizer = FusedAdamWScheduleFree(ours.parameters())
    loads = [(ours, theirs.state_dict()), (optimizer, through_a_file(authors))]
    for target, saved in loads if is_the_model_first else loads[::-1]:
        target.load_state_dict(saved)
    run(ours, optimizer, range(10, 20)).eval(), run(theirs, authors, range(10, 20)).eval()
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-11)
    with pytest.raises(KeyError):  # and it does not go on with a z of its own making
        authors.load_state_dict(optimizer.state_dict())
        run(theirs, authors, [0])


def whole_weights(optimizer, model):
    return torch.cat([x.cpu().flatten() for x in optimizer.fp32_state_dict(model).values()])


def trained(mode, device, **store):
    dtype, options = MODES[mode]
    model = model_in(dtype, device)
    optimizer = FusedAdamWScheduleFree(model.parameters(), 0.02, **options, **store)
    return model, run(model, optimizer, range(20))


@each_mode
def test_eval_gives_the_average_to_the_last_bit_that_is_kept(device, mode):
    model, optimizer = trained(mode, device)
    y = whole_weights(optimizer, model).double()
    offsets = [optimizer.state[param]["z_minus_y"].cpu().flatten() for param in model.parameters()]
    x = y + (1 - 1 / 0.9) * torch.cat(offsets).double()
    optimizer.eval()
    bits = {"float16": 11, "float32_state": 8, "stochastic": 8, "seven_bytes": 16}.get(mode, 23)
    assert (x - y).abs().max() > 1e-3
    torch.testing.assert_close(
        whole_weights(optimizer, model).double(), x, rtol=1.01 * 2**-bits, atol=5e-8
    )


@each_mode
def test_evaluating_often_does_not_move_the_weights(device, mode):
    model, optimizer = trained(mode, device)
    start, seen = whole_weights(optimizer, model), []
    for _ in range(30):
        optimizer.eval(), optimizer.eval(), optimizer.train(), optimizer.train()
        seen.append(whole_weights(optimizer, model))
    assert_same_bits(seen[-1], seen[1])
    assert (seen[0] == start).float().mean() > 0.9


@each_mode
@pytest.mark.parametrize("store", ["cpu_offload", "swap_dir"])
def test_every_store_gives_the_same_bits_in_both_modes(device, mode, store, tmp_path):
    seen = []
    for options in ({}, {store: store == "cpu_offload" or tmp_path}):
        model, optimizer = trained(mode, device, **options)
        optimizer.eval()
        seen.append([snapshot(optimizer), snapshot(run(model, optimizer, [20]))])
    assert_same_bits(*seen)


def test_a_run_that_was_saved_in_eval_mode_resumes_exactly(device):
    model, optimizer = trained("seven_bytes", device)
    optimizer.eval()
    resumed = FusedAdamWScheduleFree((twin := copy.deepcopy(model)).parameters())
    resumed.load_state_dict(through_a_file(optimizer))
    assert_same_bits(
        *(snapshot(run(*each, [20, 21])) for each in [(model, optimizer), (twin, resumed)])
    )


@pytest.mark.parametrize("way", ["eager", "compiled", "inside backward"])
def test_a_step_in_eval_mode_raises_and_changes_nothing(way, fresh_compiler):
    model, optimizer = trained("float32", "cpu")
    step = compiled(optimizer.step)[0] if way == "compiled" else optimizer.step
    step(), optimizer.eval(), optimizer.zero_grad()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"in eval mode\. Call optimizer\.train\(\)"):
        if way == "inside backward":
            with optimizer.step_in_backward():
                loss_on_batch(model, 0).backward()
        loss_on_batch(model, 0).backward()
        step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_skipped_step_does_not_count(device):
    model, optimizer = trained("seven_bytes", device)
    before = optimizer.state_dict()["param_groups"]
    model[0].bias.grad.fill_(math.nan)
    optimizer.step()
    assert optimizer.state_dict()["param_groups"] == before and before[0]["k"] == 20


def test_its_bytes():
    params = ones("cpu", 1, torch.bfloat16, (512, 512))
    (optimizer := FusedAdamWScheduleFree(params, **SEVEN_BYTES)).train()
    held = sum(x.nbytes for x in train(optimizer, [0]).state[params[0]].values()) / 512**2 + 4
    assert round(held, 2) == round(optimizer.explain().device_bytes, 2) == 8.01


def test_an_offset_that_would_be_rounded_to_nearest_has_32_bits():
    params = ones("cpu", 1, torch.bfloat16)
    (optimizer := FusedAdamWScheduleFree(params, stochastic_rounding=False)).train()
    assert train(optimizer, [0]).state[params[0]]["z_minus_y"].dtype == torch.float32


def test_a_beta1_of_0_is_refused():
    with pytest.raises(ValueError, match="would not tell the average"):
        FusedAdamWScheduleFree(ones("cpu"), betas=(0, 0.9))
