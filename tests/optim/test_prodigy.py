"""FusedProdigy against its authors' package, and against the paper's formula in float64."""

import copy
import math

import prodigyopt
import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import SEVEN_BYTES, compiled, ones, params_of, snapshot, through_a_file
from tests.support.two_layers import model_in, step_on_batch, weights_of
from torchops_ds.optim import FusedProdigy

OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "decouple": False},
    {"use_bias_correction": True, "lr": 0.5},
    {"safeguard_warmup": True, "lr": 0.7},
    {"beta3": 0.9, "d_coef": 2.0, "d0": 1e-4},
    {"growth_rate": 1.3},
    {"betas": (0.0, 0.99), "weight_decay": 0.1, "growth_rate": 1.2},
    {"slice_p": 11},
    {"slice_p": 4, "weight_decay": 0.1, "decouple": False, "eps": 1e-2},
]


def run(kind, model, steps, first=0, optimizer=None, **options):
    optimizer = optimizer or kind(model.parameters(), **options)
    for number in range(first, first + steps):
        step_on_batch(model, optimizer, number)
    return optimizer


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
def test_it_follows_prodigyopt(device, options, dtype, tolerance):
    ours, theirs = model_in(dtype, device), model_in(dtype)
    found = run(FusedProdigy, ours, 30, **options).param_groups[0]
    expected = run(prodigyopt.Prodigy, theirs, 30, **options).param_groups[0]
    assert expected["d"] > 10 * expected["d0"]
    for name in ("d", "d_max", "d_numerator", "k"):
        assert float(found[name]) == pytest.approx(expected[name], rel=tolerance)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=tolerance)


def test_it_follows_the_paper():
    """Its eps has the old d where the package has the new, so eps is 0 here."""
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(50, dtype=torch.float64, generator=generator)
    param = torch.zeros_like(target, requires_grad=True)
    optimizer = FusedProdigy([param], lr=0.7, eps=0)
    x, m, v, s = (torch.zeros_like(target) for _ in range(4))
    d, r, root = 1e-6, 0.0, math.sqrt(0.999)
    for _ in range(40):
        param.grad, g = param.detach() - target, x - target
        optimizer.step()
        m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * d**2 * g**2
        r = root * r + (1 - root) * 0.7 * d**2 * (g @ -x)
        s = root * s + (1 - root) * 0.7 * d**2 * g
        x, d = x - 0.7 * d * m / v.sqrt(), max(d, r / s.abs().sum())
    assert d > 0.1
    torch.testing.assert_close((param.detach(), optimizer.param_groups[0]["d"]), (x, d))


@pytest.mark.parametrize("options", [{}, {"slice_p": 11}, {"betas": (0.0, 0.99)}], ids=str)
def test_it_goes_on_from_a_checkpoint_of_prodigyopt(options):
    theirs = model_in(torch.float64)
    torch.nn.init.zeros_(theirs[-1].bias)  # whose p0 is a single 0
    authors = run(prodigyopt.Prodigy, theirs, 12, **options)
    ours = copy.deepcopy(theirs)
    (optimizer := FusedProdigy(ours.parameters())).load_state_dict(through_a_file(authors))
    run(None, ours, 12, 12, optimizer), run(None, theirs, 12, 12, authors)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-9)


def test_a_warm_up_from_0_and_missing_gradients_follow_it_too():
    models = [model_in(torch.float64) for _ in range(2)]
    for model, kind in zip(models, (FusedProdigy, prodigyopt.Prodigy), strict=True):
        optimizer = kind(model.parameters(), weight_decay=0.1, use_bias_correction=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
        for number in range(30):
            model[0].bias.requires_grad_(number % 3 == 2)
            step_on_batch(model, optimizer, number)
            schedule.step()
    torch.testing.assert_close(*map(weights_of, models), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        SEVEN_BYTES,
        {**SEVEN_BYTES, "slice_p": 3},
        {"master_weights": True},
        {"extra_weight_bits": 16},
    ],
    ids=str,
)
def test_on_bfloat16_it_finds_float32s_rate(device, options):
    wide = run(FusedProdigy, model_in(torch.float32), 150).param_groups[0]["d"]
    narrow = run(FusedProdigy, model_in(torch.bfloat16, device), 150, **options)
    assert 0.5 < narrow.param_groups[0]["d"].item() / wide < 2


@pytest.mark.parametrize(("period", "expected"), [(1, 11.02), (11, 7.38)])
def test_its_bytes(period, expected):
    params = ones("cpu", 1, torch.bfloat16, (512, 512))
    (optimizer := FusedProdigy(params, slice_p=period, **SEVEN_BYTES)).step()
    held = sum(array.nbytes for array in optimizer.state[params[0]].values()) / 512**2 + 4
    assert round(held, 2) == round(optimizer.explain().device_bytes, 2) == expected


@pytest.mark.parametrize("options", [{}, SEVEN_BYTES, {"master_weights": True}], ids=str)
@pytest.mark.parametrize("place", ["cpu_offload", "swap_dir", "compiled", "resumed"])
def test_samples_give_the_same_bits_in_every_store(
    device, options, place, tmp_path, fresh_compiler
):
    def trained(place):
        model = model_in(torch.bfloat16, device)
        store = {"cpu_offload": {place: True}, "swap_dir": {place: tmp_path}}.get(place, {})
        optimizer = FusedProdigy(model.parameters(), slice_p=7, d0=1e-3, **options, **store)
        if place == "compiled":
            step = optimizer.step
            optimizer.step = compiled(lambda: (optimizer.param_groups[0].update(lr=1.0), step()))[0]
        run(None, model, 3, 0, optimizer)
        if place == "resumed":
            saved, optimizer = through_a_file(optimizer), FusedProdigy(model.parameters())
            optimizer.load_state_dict(saved)
        return snapshot(run(None, model, 3, 3, optimizer))

    assert_same_bits(trained(place), trained(None))


def test_a_logged_estimate_stays_as_it_was():
    model, logged = model_in(torch.float32), []
    optimizer = FusedProdigy(model.parameters())
    for number in range(10):
        step_on_batch(model, optimizer, number)
        logged.append(optimizer.param_groups[0]["d"])
    assert logged[0] == 1e-6 < logged[5] < logged[9]
    assert type(optimizer.state_dict()["param_groups"][0]["d"]) is float


def test_a_skipped_step_and_a_group_at_a_rate_of_0_change_nothing(device):
    model = model_in(torch.float32, device)
    groups = [{"params": model[0].parameters()}, {"params": model[-1].parameters()}]
    optimizer = run(None, model, 8, 0, FusedProdigy(groups, max_grad_norm=1.0, weight_decay=0.1))
    before, saved = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    model[0].bias.grad.fill_(math.inf)
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == saved
    optimizer.param_groups[0]["lr"] = 0
    step_on_batch(model, optimizer, 9)
    assert_same_bits(snapshot(optimizer)[:2], before[:2])
    assert not params_of(optimizer)[-1].equal(before[-1]["p"])


def test_it_starts_from_the_masters_that_it_is_given():
    model = model_in(torch.float32)
    weights = copy.deepcopy(model.state_dict())
    optimizer = FusedProdigy(model.bfloat16().parameters(), master_weights=True)
    optimizer.set_master_weights(model, weights)
    assert_same_bits(optimizer.state[model[0].weight]["p0"], weights["0.weight"])


@pytest.mark.parametrize(
    ("groups", "options", "words"),
    [
        ([{}], {"state_dtype": torch.float16}, "state_dtype: .* underflow"),
        ([{}], {"slice_p": 0}, "slice_p: expected an integer >= 1, got 0"),
        ([{}], {"d0": 0}, "expected a finite number > 0, got 0"),
        ([{}, {"d_coef": 2.0}], {}, "d_coef: expected one value for all groups"),
        ([{}, {"betas": (0.9, 0.9)}], {}, "beta3: expected one value for all groups"),
    ],
)
def test_what_cannot_be_right_is_refused(groups, options, words):
    with pytest.raises(ValueError, match=words):
        FusedProdigy([{"params": ones("cpu"), **each} for each in groups], **options)


def test_so_is_the_step_inside_backward():
    with pytest.raises(RuntimeError, match="needs sums over all gradients"):
        FusedProdigy(ones("cpu")).step_in_backward().__enter__()


def test_weights_that_are_loaded_after_a_dummy_step_are_where_it_starts():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, plain = model_in(torch.float32), model_in(torch.float32)
    torch.nn.init.ones_(model[0].weight)
    get_optimizer_state_dict(model, optimizer := FusedProdigy(model.parameters()))
    model.load_state_dict(plain.state_dict())
    run(None, model, 10, 0, optimizer), run(FusedProdigy, plain, 10)
    assert_same_bits(weights_of(model), weights_of(plain))


def test_a_slow_group_does_not_hold_the_estimate_down_under_the_safeguard():
    def estimate(lr):
        model = model_in(torch.float64)
        groups = [{"params": model[0].parameters()}, {"params": model[-1].parameters(), "lr": lr}]
        optimizer = FusedProdigy(groups, safeguard_warmup=True, fsdp_in_use=False)
        return run(None, model, 30, 0, optimizer).param_groups[0]["d"].item()

    assert estimate(1e-9) == pytest.approx(estimate(0), rel=1e-6) and estimate(0) > 1e-4
