"""Checkpoints that another optimizer wrote, with other options or in another form."""

import collections
import itertools
import math
import warnings

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    FLOAT_MODES,
    build,
    each_mode,
    each_optimizer,
    ones,
    parameters,
    params_of,
    rule_of,
    snapshot,
    state_of,
    through_a_file,
    train,
    two_groups,
)
from torchops_ds.optim import FusedAdam

pytestmark = pytest.mark.filterwarnings("error:.*load_state_dict")

WANTED = {"master_weights": True, "max_grad_norm": 1}


def test_options_that_a_load_turns_off_are_named(device, any_class):
    saved = build(any_class, "float32", device).state_dict()
    optimizer = any_class(two_groups(parameters(device, torch.bfloat16)), **WANTED)
    with pytest.raises(UserWarning):  # as an error, it comes before any change
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["master_weights"]
    with pytest.warns(match="master_weights=True, max_grad_norm=1.*keep_options=True") as caught:
        optimizer.load_state_dict(saved)
    assert len(caught) == 1 and not optimizer.param_groups[0]["master_weights"]


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        ({"stochastic_rounding": True}, {"stochastic_rounding": False}, "stochastic_rounding=True"),
        ({"stochastic_rounding": True}, {}, None),
        ({"state_dtype": "float32"}, {}, "state_dtype=torch.float32"),
        ({"state_dtype": "float32"}, {"state_dtype": "bfloat16"}, "state_dtype=torch.float32"),
        ({"max_grad_norm": 2}, {"max_grad_norm": math.inf}, "max_grad_norm=2"),
        ({"max_grad_norm": math.inf}, {}, "max_grad_norm=inf"),
        ({"max_grad_norm": 2}, {"max_grad_norm": 3}, None),
        ({}, WANTED, None),
    ],
    ids=str,
)
def test_which_changes_warn(ours, theirs, named):
    source, target = (FusedAdam(ones("cpu", dtype=torch.bfloat16), **x) for x in (theirs, ours))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        target.load_state_dict(train(source, [0]).state_dict())
    assert [f"turn off {named}." in str(each.message) for each in caught] == [True] * bool(named)


def test_kept_masters_accumulate_small_steps(device, any_class):
    saved = any_class(ones(device), lr=1e-4).state_dict()
    (param,) = ones(device, dtype=torch.bfloat16)
    optimizer = any_class([param], lr=1.0, keep_options=True, **WANTED)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 1e-4  # all else is still the checkpoint's
    assert optimizer.param_groups[0].items() >= WANTED.items()
    assert optimizer.state_dict()["param_groups"][0].keys() == saved["param_groups"][0].keys()
    for _ in range(100):
        optimizer.step()
    master = optimizer.state[param]["master_param"]
    assert (master < 1 - 1e-3).all() and (param == master.bfloat16()).all()
    assert rule_of(optimizer).name != "adam" or (param == 0.98828125).all()


@each_optimizer
def test_keep_options_converts_between_all_float_modes(device, make):
    for source_mode, mode in itertools.product(FLOAT_MODES, repeat=2):
        source = train(build(make, source_mode, device), [0, 1])
        target = build(make, mode, device, keep_options=True, rounding_seed=7)
        target.load_state_dict(through_a_file(source))
        native = train(build(make, mode, device, rounding_seed=7), [0])
        running = target._context.rules.running
        pairs = zip(*(x.state_dict()["param_groups"] for x in (native, source)), strict=True)
        expected = [{**own, **{key: theirs[key] for key in running}} for own, theirs in pairs]
        assert target.state_dict()["param_groups"] == expected
        for ours, theirs, like in zip(*map(snapshot, (target, source, native)), strict=True):
            theirs = {"master_param": ours["p"], **theirs, "p": ours["p"]}
            assert_same_bits(ours, {name: theirs[name].to(like[name].dtype) for name in like})


@each_optimizer
@each_mode
@pytest.mark.parametrize("keep_options", [False, True])
def test_an_ordinary_resume_is_quiet_and_exact(device, make, mode, keep_options):
    source = train(build(make, mode, device), [0])
    target = train(build(make, mode, device, keep_options=keep_options), [0])
    target.state.clear()
    target.load_state_dict(through_a_file(source))
    assert_same_bits(snapshot(train(target, [1])), snapshot(train(source, [1])))


@pytest.mark.parametrize("text_in_groups", [False, True])
def test_keys_that_became_strings(device, any_class, text_in_groups):
    # Nothing is stepped, so that no worker has to start.
    saved = build(any_class, "float32", device).state_dict()
    model = build(any_class, "float32", device)
    states = [
        {"step": torch.tensor(7.0), **state_of(model, p, number + 1.0)}
        for number, p in enumerate(parameters(device))
    ]
    saved["state"] = {str(key): state for key, state in enumerate(states)}
    for group in saved["param_groups"] if text_in_groups else []:
        group["params"] = [str(key) for key in group["params"]]
    optimizer = build(any_class, "float32", device)
    optimizer.load_state_dict(saved)
    assert_same_bits(through_a_file(optimizer)["state"], dict(enumerate(states)))


@each_optimizer
def test_state_that_would_be_lost_or_misread_is_refused(make):
    optimizer = train(build(make, "float32", "cpu"), [0])
    saved, before = through_a_file(optimizer), snapshot(optimizer)
    by_name = {f"layer.{key}": state for key, state in saved["state"].items()}
    as_lists = {k: {n: v.tolist() for n, v in state.items()} for k, state in saved["state"].items()}
    for state, message in [(by_name, "moments under 'layer."), (as_lists, "floats, got list")]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({**saved, "state": state})
    with pytest.raises(ValueError, match="state_dict: expected a dict, got str"):
        optimizer.load_state_dict("optimizer.pt")
    assert_same_bits(snapshot(optimizer), before)


def test_optimis_debiased_moments_are_refused(any_class):
    import optimi

    theirs = train(optimi.AdamW(two_groups(parameters("cpu")), lr=0.01), [0, 1])
    ours = any_class(two_groups(params_of(theirs)))
    with pytest.raises(ValueError, match=r"got one with .*'beta1'"):
        ours.load_state_dict(theirs.state_dict())


def test_masters_that_were_given_outlast_a_checkpoint_without_any(device, any_class):
    model = torch.nn.Linear(3, 1, bias=False, device=device)
    weights = model.state_dict()
    optimizer = any_class(model.bfloat16().parameters(), keep_options=True, **WANTED)
    optimizer.set_master_weights(model, weights)
    state = {"step": 3, **state_of(optimizer, model.weight, 1.0)}
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{"params": [0]}]})
    assert optimizer.state[model.weight]["step"] == 3
    assert_same_bits(optimizer.fp32_state_dict(model), weights)


@each_optimizer
def test_state_that_finds_no_parameter_is_reported(make):
    saved = through_a_file(train(build(make, "masters", "cpu"), [0]))
    with pytest.warns(match="has master weights for parameters that are not of 16 bits"):
        build(make, "float32", "cpu").load_state_dict(saved)
    saved["state"][9] = saved["state"].pop(3)
    with pytest.warns(match=r"no group lists the keys \[9\]"):
        build(make, "masters", "cpu").load_state_dict(saved)


def test_a_state_dict_of_live_objects_keeps_the_users_entries():
    source = train(FusedAdam([{"params": ones("cpu"), "history": collections.deque([1])}]), [0])
    target = FusedAdam(params_of(source))
    target.load_state_dict({"state": dict(source.state), "param_groups": source.param_groups})
    assert target.param_groups[0]["history"] == collections.deque([1])
    assert_same_bits(snapshot(target), snapshot(source))
