"""Clipping, loss scaling, masters and stochastic rounding, against torch's unfused sequence."""

import math

import pytest
import torch

from tests.support.steps import assert_all, assert_same_bits
from tests.support.training import (
    build,
    each_optimizer,
    give_grads,
    ones,
    parameters,
    params_of,
    snapshot,
    train,
    two_groups,
)
from torchops_ds._conformance import reference
from torchops_ds.optim import FusedAdam


def unfused(make, params):
    """An optimizer that takes the plain step and nothing else: torch's, where it has one."""
    make = torch.optim.AdamW if make is FusedAdam else make
    return make(two_groups(params), lr=0.01, weight_decay=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


@each_optimizer
def test_clipping(device, make, prepare):
    ours = prepare(build(make, "float32", device, max_grad_norm=2))
    theirs = unfused(make, parameters(device))
    assert ours.last_grad_norm.isnan()
    for seed, scale in enumerate([1.0, 0.01, 30.0]):
        for optimizer in (ours, theirs):
            give_grads(params_of(optimizer), seed, scale)
        grads = [param.grad.clone() for param in params_of(ours)]
        ours.step()
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 2.0)
        theirs.step()
        assert_close([ours.last_grad_norm, snapshot(ours)], [norm, snapshot(theirs)])
        assert_same_bits([param.grad for param in params_of(ours)], grads)


@each_optimizer
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_skips_the_step(back_end, make, bad):
    optimizer = train(build(make, "masters", back_end), [0])
    before = snapshot(optimizer)
    params_of(optimizer)[-1].grad.fill_(bad)
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    assert not optimizer.last_grad_norm.isfinite()


def test_an_infinite_limit_measures_without_clipping(device):
    measuring = train(build(FusedAdam, "float32", device, max_grad_norm=math.inf), [0])
    plain = train(build(FusedAdam, "float32", device), [0])
    assert_same_bits(snapshot(measuring), snapshot(plain))
    norm = reference.norm(param.grad for param in params_of(plain))
    assert measuring.last_grad_norm.item() == pytest.approx(norm) and plain.last_grad_norm is None


def scaled_step(optimizer, scaler, gradients, unscale):
    optimizer.zero_grad()
    pairs = zip(params_of(optimizer), gradients, strict=True)
    scaler.scale(sum((param * gradient).sum() for param, gradient in pairs)).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_unscales_once_and_skips_an_overflow(device, unscale, prepare):
    (param,) = ones(device)
    optimizer = prepare(FusedAdam([param], lr=0.1))
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    scaled_step(optimizer, scaler, [1.0], unscale)
    assert_all(optimizer.state[param]["exp_avg"], 0.1)
    before = snapshot(optimizer)
    scaled_step(optimizer, scaler, [math.inf], unscale)
    assert_same_bits(snapshot(optimizer), before)
    assert scaler.get_scale() == 512
    scaled_step(optimizer, scaler, [1.0], unscale)
    assert_all(optimizer.state[param]["exp_avg"], 0.19)


@each_optimizer
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_with_clipping(device, make, unscale, prepare):
    ours = prepare(build(make, "float32", device, max_grad_norm=2))
    theirs, scaler = unfused(make, parameters(device)), torch.amp.GradScaler(device.type)
    for seed in range(3):
        give_grads(params_of(theirs), seed)
        scaled_step(ours, scaler, [param.grad for param in params_of(theirs)], unscale)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 2.0)
        theirs.step()
        assert_close([ours.last_grad_norm, snapshot(ours)], [norm, snapshot(theirs)])


def test_grad_scaler_with_float16_gradients(device):
    (param,) = ones(device, dtype=torch.float16)
    optimizer = FusedAdam([param], lr=0.1, master_weights=True)
    scaled_step(optimizer, torch.amp.GradScaler(device.type, init_scale=1024), [1.0], False)
    assert_all(optimizer.state[param]["exp_avg"], 0.1)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights(device, make, dtype, prepare):
    params = parameters(device, dtype)
    ours = prepare(make(two_groups(params), lr=0.01, master_weights=True, max_grad_norm=2))
    masters = [param.detach().float().requires_grad_() for param in params]
    theirs = unfused(make, masters)
    for seed in range(3):
        train(ours, [seed])
        for master, param in zip(masters, params, strict=True):
            master.grad = param.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 2.0)
        theirs.step()
    for state, expected in zip(snapshot(ours), snapshot(theirs), strict=True):
        master = state.pop("master_param")
        assert_same_bits(state["p"], master.to(dtype))
        assert_close({**state, "p": master}, expected)


def hundred_small_steps(device, **options):
    (param,) = ones(device, dtype=torch.bfloat16, size=20_000)
    optimizer = FusedAdam([param], lr=1e-4, **options)
    for _ in range(100):
        optimizer.step()
    return reference.exact(param)


def test_an_update_too_small_for_bfloat16_accumulates(device):
    assert (hundred_small_steps(device, stochastic_rounding=False) == 1).all()
    assert (hundred_small_steps(device, master_weights=True) == 0.98828125).all()
    assert abs(hundred_small_steps(device).mean() - 0.99) < 2e-4


@each_optimizer
def test_stochastic_rounding_picks_a_neighbour_of_the_exact_step(device, make, prepare):
    ours = train(prepare(build(make, "stochastic", device, state_dtype=torch.float32)), [0])
    wide = [param.detach().float().requires_grad_() for param in parameters(device, torch.bfloat16)]
    for param, narrow in zip(wide, params_of(ours), strict=True):
        param.grad = narrow.grad.float()
    unfused(make, wide).step()
    torch.testing.assert_close([p.float() for p in params_of(ours)], wide, rtol=2**-7, atol=0)
    assert not torch.equal(params_of(ours)[0], wide[0].bfloat16())


def test_equal_tensors_round_differently_but_runs_repeat(device):
    def run(**group):
        params = ones(device, 3, torch.bfloat16, 500)
        groups = [{"params": params[:2], **group}, {"params": params[2:], **group}]
        FusedAdam(groups, stochastic_rounding=True).step()
        return [tuple(param.tolist()) for param in params]

    assert run() == run()
    assert len({*run(), *run(rounding_seed=1)}) == 6


@each_optimizer
@pytest.mark.parametrize("steps_before", [0, 2])
def test_weights_loaded_later_replace_the_masters(back_end, make, steps_before):
    optimizer = train(build(make, "masters", back_end), range(steps_before))
    for param in params_of(optimizer):
        param.data.copy_(torch.full_like(param, 8))
    for state in snapshot(train(optimizer, [5])):
        assert (state["master_param"] - 8).abs().max() < 1


def test_float16_defaults_survive_a_gradient_that_vanishes(back_end):
    (param,) = ones(back_end, dtype=torch.float16)
    optimizer = FusedAdam([param], lr=1e-2)
    for gradient in (1e-3, 0, 0, 0):
        before = param.detach().clone()
        param.grad.fill_(gradient)
        optimizer.step()
        assert (before - param).min() > 0 and (before - param).max() < 1.1e-2


@pytest.mark.parametrize(
    ("dtype", "options", "state_bytes"),
    [
        (torch.float32, {"master_weights": True}, 8),
        (torch.float32, {"state_dtype": torch.bfloat16}, 4),
        (torch.bfloat16, {}, 4),
        (torch.bfloat16, {"master_weights": True}, 12),
        (torch.bfloat16, {"master_weights": True, "state_dtype": torch.bfloat16}, 8),
        (torch.float16, {}, 8),
    ],
)
def test_bytes_of_state_for_each_element(device, dtype, options, state_bytes):
    (param,) = ones(device, dtype=dtype, size=100)
    state = train(FusedAdam([param], **options), [0]).state[param]
    assert sum(tensor.nbytes for tensor in state.values()) == 100 * state_bytes + 4


def test_a_norm_from_outside(device, any_class):
    """Half of a model, given the norm of the whole, clips as it would inside the whole."""
    params = parameters(device)
    whole = any_class(parameters(device), max_grad_norm=2)
    half = any_class(params[:1], max_grad_norm=2)
    for seed, convert in enumerate([torch.clone, float, lambda norm: norm.cpu().view(1)]):
        give_grads(params, seed)
        half.step(grad_norm=convert(train(whole, [seed]).last_grad_norm))
    half.step(grad_norm=math.inf)
    assert_same_bits(snapshot(half), snapshot(whole)[:1])
    assert half.skipped_steps == 1


def test_a_norm_from_outside_through_a_scaler(device, prepare):
    (param,) = ones(device)
    optimizer = prepare(FusedAdam([param], max_grad_norm=1))
    scaler = torch.amp.GradScaler(device.type)
    optimizer.zero_grad()
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer, grad_norm=torch.tensor(1e4, device=device))
    assert_all(optimizer.state[param]["exp_avg"] * 1e5, 1)


@pytest.mark.parametrize(
    ("limit", "norm", "message"),
    [
        (0, 1.0, "max_grad_norm: expected a number > 0 beside grad_norm, got 0"),
        (1, -1.0, "grad_norm: expected a number >= 0, inf or NaN, got -1"),
        (1, torch.ones(2), "grad_norm: expected a number or a one-element float tensor"),
    ],
)
def test_a_bad_norm_from_outside(limit, norm, message):
    (param,) = ones("cpu")
    with pytest.raises(ValueError, match=f"FusedAdam: {message}"):
        FusedAdam([param], max_grad_norm=limit).step(grad_norm=norm)
    assert (param == 1).all()


def test_a_negative_norm_that_no_check_can_see_skips_the_step(device, fresh_compiler):
    (param,) = ones(device)
    optimizer = FusedAdam([param], max_grad_norm=1)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(norm):  # it changes an object, so the graph holds the ops themselves
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step(grad_norm=norm)

    step(torch.tensor(-2.0, device=device))
    assert (param == 1).all() and optimizer.skipped_steps == 1
