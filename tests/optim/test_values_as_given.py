"""Keywords of torch's, values from NumPy and config libraries, and what schedulers write."""

import copy
import enum

import numpy
import pytest
import torch
from torch.optim import lr_scheduler

from tests.support.steps import ENTRIES, PLAIN, Tensors, assert_same_bits, take_step
from tests.support.training import (
    MomentumAdafactor,
    Prodigy,
    accepted,
    each_optimizer,
    ones,
    parameters,
    snapshot,
    through_a_file,
    train,
)
from torchops_ds.optim import FusedAdam


def assert_plain(value):
    assert type(value) in (dict, list, tuple, str, int, float, bool, type(None)), repr(value)
    for item in (
        value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    ):
        assert_plain(item)


class Precision(str, enum.Enum):
    LOW = "bfloat16"


USUAL = {
    "lr": 0.5,
    "betas": (0.5, 0.0),
    "weight_decay": 1.0,
    "state_dtype": torch.bfloat16,
    "stochastic_rounding": True,
    "rounding_seed": 7,
}
UNUSUAL = {
    "lr": numpy.float32(0.5),
    "betas": numpy.array([0.5, 0]),
    "weight_decay": numpy.array(1),
    "state_dtype": "bfloat16",
    "stochastic_rounding": numpy.True_,
    "rounding_seed": numpy.int64(7),
    "max_grad_norm": None,
}
TORCHS = {"fused": True, "foreach": None, "capturable": True, "differentiable": False}


def assert_trains_as_usual(optimizer, make, device):
    usual = make(parameters(device), **accepted(make, **USUAL))
    assert_same_bits(snapshot(train(optimizer, [0, 1])), snapshot(train(usual, [0, 1])))
    groups = through_a_file(optimizer)["param_groups"]
    assert_plain(groups)
    assert groups[0].keys() == usual.state_dict()["param_groups"][0].keys()


def test_in_the_constructor(device, any_class):
    assert_trains_as_usual(
        any_class(parameters(device), **accepted(any_class, **UNUSUAL), **TORCHS), any_class, device
    )


@each_optimizer
@pytest.mark.parametrize("way", ["add_param_group", "edit", "load"])
def test_in_a_group(device, make, way):
    unusual = accepted(make, **UNUSUAL)
    optimizer = make([{"params": parameters(device), **(unusual if "add" in way else {})}])
    if way == "edit":
        optimizer.param_groups[0].update(unusual)
    elif way == "load":
        saved = optimizer.state_dict()
        saved["param_groups"][0].update(unusual)
        optimizer.load_state_dict(saved)
    assert_trains_as_usual(optimizer, make, device)


@each_optimizer
def test_from_a_config_library(make):
    from omegaconf import OmegaConf

    text = "{lr: 0.5, betas: [0.5, 0], weight_decay: 1, state_dtype: bf16, max_grad_norm: null}"
    config = {**USUAL, **OmegaConf.create(text)}
    assert not isinstance(config["betas"], list)
    assert_trains_as_usual(make(parameters("cpu"), **accepted(make, **config)), make, "cpu")


@each_optimizer
def test_tensors_serve_as_numbers(device, make):
    variants = [
        {"lr": 0.5, "betas": (0.5, 0.0)},
        {"lr": torch.tensor([0.5], device=device), "betas": (torch.tensor(0.5), 0)},
        {"lr": 0.5, "betas": torch.tensor([0.5, 0])},
    ]
    first, *others = (
        snapshot(train(make(parameters(device), **accepted(make, **v)), [0, 1])) for v in variants
    )
    assert_same_bits(others, [first] * 2)


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16", "bf16", Precision.LOW])
def test_a_dtype_by_name(name):
    assert FusedAdam(ones("cpu"), state_dtype=name).defaults["state_dtype"] is torch.bfloat16


def test_the_users_own_entries_stay_theirs_and_are_saved_plain():
    notes, betas = {"scales": numpy.ones(2)}, [0.5, 0.5]
    optimizer = FusedAdam([{"params": ones("cpu"), "notes": notes}], betas=betas)
    assert optimizer.param_groups[0]["notes"] is notes
    assert optimizer.param_groups[0]["betas"] is betas
    assert through_a_file(optimizer)["param_groups"][0]["notes"] == {"scales": [1, 1]}


@each_optimizer
def test_torchs_keywords_are_checked(make):
    with pytest.raises(ValueError, match=r"differentiable: expected False .* got True"):
        make(ones("cpu"), differentiable=True)
    with pytest.raises(ValueError, match="fused: expected True or False, got 'maybe'"):
        make(ones("cpu"), fused="maybe")


@each_optimizer
def test_fused_false_leaves_an_overflow_to_the_scaler(device, make):
    optimizer, calls = copy.deepcopy(make(ones(device), fused=False)), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(param.grad[0].item()))
    (param,) = optimizer.param_groups[0]["params"]
    scaler = torch.amp.GradScaler(device.type)
    for gradient in (3.0, torch.inf):
        optimizer.zero_grad()
        scaler.scale(param.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
    assert calls == [3]


def test_a_numpy_schedule(device, prepare):
    (param,) = ones(device)
    optimizer = prepare(FusedAdam([param], lr=0.1))
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: numpy.exp2(-step))
    for _ in range(3):
        optimizer.step()
        schedule.step()
    assert param.tolist() == pytest.approx([1 - 0.175] * 5)
    assert_plain(through_a_file(optimizer)["param_groups"])


def run_out(optimizer, schedule, steps):
    for _ in range(steps):
        optimizer.step()
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0


def test_a_schedule_that_misses_zero_by_rounding(device, any_class):
    (param,) = ones(device)
    optimizer = any_class([param], lr=0.1)
    run_out(optimizer, lr_scheduler.LinearLR(optimizer, 0.1, 0, total_iters=4), 4)
    with torch.no_grad():
        param.zero_()  # where even -5.6e-21 would show
        if isinstance(
            optimizer, MomentumAdafactor
        ):  # its momentum is one of past steps, with their rates
            optimizer.state[param]["exp_avg"].zero_()
        optimizer.state[param].get("z_minus_y", param).zero_()  # the average moves at any rate
    optimizer.step()
    assert not param.any()
    any_class(ones(device)).load_state_dict(through_a_file(optimizer))


@each_optimizer
def test_that_miss_in_a_compiled_step(device, make, fresh_compiler):
    (param,) = ones(device)
    param.data.zero_()
    optimizer = make([param])
    optimizer.param_groups[0]["lr"] = -5.6e-21
    torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")()
    assert not param.any() and optimizer.state[param]["step"] == (make is not Prodigy)


@pytest.mark.parametrize("op", ENTRIES)
def test_that_miss_in_every_op(back_end, op):
    tensors = Tensors.ones([5], back_end)
    tensors.params[0].zero_()
    take_step(op, tensors, type(PLAIN)(**{**vars(PLAIN), "lr": -5.6e-21}))
    assert not tensors.params[0].any() and tensors.exp_avgs[0].all() == bool(ENTRIES[op].states)


@each_optimizer
def test_a_schedule_that_has_run_out_saves_and_loads_but_takes_no_step(make):
    optimizer = make(ones("cpu"))
    options = {"anneal_strategy": "linear", "cycle_momentum": False}
    run_out(optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, 10, **options), 10)
    resumed = make(ones("cpu"))
    resumed.load_state_dict(through_a_file(optimizer))
    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=r"lr: expected a finite number >= 0, got -0\.01"):
        resumed.step()
