"""Skipped steps are counted, a stall is reported, and a large loss scale causes none."""

import copy
import math
import warnings

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    build,
    each_optimizer,
    give_grads,
    ones,
    params_of,
    snapshot,
)
from torchops_ds._conformance import reference
from torchops_ds.optim import FusedAdam


def stall_warnings(optimizer, gradients):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for gradient in gradients:
            params_of(optimizer)[0].grad[2] = gradient
            optimizer.step()
    return [str(warning.message) for warning in caught if "in a row" in str(warning.message)]


def test_a_long_run_is_counted_and_warns_once(device, any_class):
    (param,) = ones(device)
    optimizer = any_class([param], max_grad_norm=1)
    (message,) = stall_warnings(optimizer, [math.nan] * 200)
    assert "no weight has moved for 50 steps" in message
    count = optimizer.skipped_steps
    assert (count.item(), count.shape, count.dtype, count.device) == (200, (), torch.int64, device)
    assert (param == 1).all()


def test_each_long_run_warns_and_short_ones_do_not(device, prepare):
    optimizer = prepare(FusedAdam(ones(device), max_grad_norm=1))
    assert not stall_warnings(optimizer, ([math.inf] * 49 + [1]) * 3)
    assert len(stall_warnings(optimizer, ([math.inf] * 130 + [1]) * 2)) == 2
    assert optimizer.skipped_steps == 3 * 49 + 2 * 130


def test_a_stall_warns_under_inductor(device, fresh_compiler):
    optimizer = FusedAdam(ones(device), max_grad_norm=1)
    optimizer.step = torch.compile(optimizer.step, fullgraph=True)
    assert len(stall_warnings(optimizer, [1] + [math.nan] * 150)) == 1
    assert optimizer.skipped_steps == 150


@each_optimizer
@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_an_overflow_counts_once_for_all_groups(device, make, max_grad_norm, prepare):
    optimizer = prepare(build(make, "float32", device, max_grad_norm=max_grad_norm))
    scaler, counts = torch.amp.GradScaler(device.type), []
    for gradient in (1, math.inf, 1, math.nan):
        optimizer.zero_grad()
        scaler.scale(sum(param.sum() for param in params_of(optimizer)) * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        counts.append(optimizer.skipped_steps)
    assert counts == [0, 1, 1, 2]


@each_optimizer
def test_the_count_outlasts_a_copy_a_load_and_a_new_group(device, make):
    optimizer = make(ones(device), max_grad_norm=1)
    stall_warnings(optimizer, [math.nan] * 3)
    twin = copy.deepcopy(optimizer)
    twin.load_state_dict(optimizer.state_dict())
    twin.add_param_group({"params": ones(device)})
    stall_warnings(twin, [math.nan])
    assert (optimizer.skipped_steps, twin.skipped_steps) == (3, 4)


def test_a_scaler_that_grows_without_end(device):
    model = torch.nn.Linear(8, 1, device=device)
    optimizer = FusedAdam(model.parameters(), max_grad_norm=1)
    scaler = torch.amp.GradScaler(device.type, growth_interval=10)
    for inputs in torch.randn(2000, 4, 8, device=device):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = (model(inputs).float() - inputs[:, :1]).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    updates = optimizer.state[model.weight]["step"].item()
    assert scaler.get_scale() > 2.0**120
    assert updates >= 1950 and updates + optimizer.skipped_steps == 2000


@each_optimizer
@pytest.mark.parametrize("mode", ["float32", "masters"])
@pytest.mark.parametrize("exponent", [70, 124])
def test_a_huge_scale_changes_no_bit(every_kernel, make, mode, exponent):
    """At 2^124, one factor to unscale and clip would be far below the smallest normal float32."""
    runs = []
    for scale in (1.0, 2.0**exponent):
        optimizer = build(make, mode, every_kernel, max_grad_norm=1e-3)
        optimizer.grad_scale = torch.tensor(scale, device=every_kernel)
        give_grads(params_of(optimizer), 0, scale)
        optimizer.step()
        runs.append([optimizer.last_grad_norm, snapshot(optimizer)])
    assert runs[0][0].isfinite()
    assert_same_bits(*runs)


@pytest.mark.parametrize("scale", [2.0**-20, 3.0, 1e30, 2.0**127, 3e38])
def test_the_norm_under_any_scale(every_kernel, scale):
    grads = [(torch.rand(1000) * scale).to(every_kernel)]
    scale = torch.tensor(scale, device=every_kernel)
    norm = torch.ops.deepspeed.grad_norm(grads, grad_scale=scale)
    assert norm.item() == pytest.approx(reference.norm(grads) / scale.item(), rel=1e-6)
