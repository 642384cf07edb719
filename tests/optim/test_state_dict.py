# ruff: noqa: E501  (expecttest writes the messages)

import copy
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from tests.support.steps import assert_all, assert_same_bits
from tests.support.training import (
    FLOAT_MODES,
    build,
    each_mode,
    each_optimizer,
    ones,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
    two_groups,
)
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion


def resumed_as(make, optimizer):
    """A new optimizer with default options, on copies of the parameters."""
    resumed = make(two_groups(copy.deepcopy(params_of(optimizer))))
    resumed.load_state_dict(through_a_file(optimizer))
    return resumed


@each_optimizer
@each_mode
def test_resuming_is_exact(device, make, mode):
    resumed = resumed_as(make, train(build(make, mode, device), range(3)))
    straight = train(build(make, mode, device), range(6))
    assert_same_bits(snapshot(train(resumed, range(3, 6))), snapshot(straight))


@each_optimizer
def test_loaded_state_shares_no_memory_with_its_source(device, make):
    source = train(build(make, "masters", device), [0])
    before, other = snapshot(source), build(make, "masters", device)
    other.load_state_dict(source.state_dict())
    train(other, [1])
    assert_same_bits(snapshot(source), before)


@pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"maximize": True}], ids=str)
def test_from_torch_and_back(device, theirs, options):
    def start():
        return theirs(two_groups(parameters(device)), lr=0.01, **options)

    ours = train(resumed_as(FusedAdam, train(start(), [0, 1])), [2, 3])
    back = train(resumed_as(theirs, ours), [4, 5])
    expected = snapshot(train(start(), range(6)))
    torch.testing.assert_close(snapshot(back), expected, check_device=False)


def test_into_torch(device):
    back = train(
        resumed_as(torch.optim.AdamW, train(build(FusedAdam, "float32", device), [0])), [1]
    )
    expected = snapshot(train(build(FusedAdam, "float32", device), [0, 1]))
    torch.testing.assert_close(snapshot(back), expected, check_device=False)


def test_options_that_a_checkpoint_lacks_come_from_the_constructor(device):
    theirs = train(torch.optim.AdamW(two_groups(parameters(device, torch.bfloat16))), [0])
    ours = FusedAdam(two_groups(params_of(theirs)), master_weights=True, max_grad_norm=3)
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[1]["max_grad_norm"] == 3
    for state, old in zip(snapshot(ours), snapshot(theirs), strict=True):
        expected = [old["p"].float(), old["exp_avg"].float()]
        assert_same_bits([state["master_param"], state["exp_avg"]], expected)


def test_a_count_on_the_last_parameter_alone_serves_the_group(device):
    """As DeepSpeed's FusedAdam stores it."""
    params = ones(device, 3)
    optimizer = FusedAdam(params, lr=0.1)
    moments = {
        "exp_avg": torch.full((5,), 1 - 0.9**5),
        "exp_avg_sq": torch.full((5,), 1 - 0.999**5),
    }
    state = {index: {"step": step, **moments} for index, step in enumerate([0, 0, 5])}
    optimizer.load_state_dict({"state": state, "param_groups": [{"params": [0, 1, 2]}]})
    optimizer.step()
    assert_all(torch.cat(params), 0.9)


def test_hooks_see_the_whole_state(device):
    optimizer, seen = train(build(FusedAdam, "masters", device), [0]), []
    fresh = build(FusedAdam, "masters", device)
    fresh.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    fresh.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    fresh.load_state_dict(optimizer.state_dict())
    assert seen == [4, 4]


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    optimizer = train(build(FusedAdam, "float32", "cpu"), [0])
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]

    def refusal(spoil, make=FusedAdam):
        saved = train(build(make, "float32", "cpu", betas=(0.5, 0.5)), [1, 2]).state_dict()
        spoil(saved)
        with pytest.raises(ValueError) as error:
            optimizer.load_state_dict(saved)
        assert_same_bits(snapshot(optimizer), before)
        assert optimizer.state_dict()["param_groups"] == groups
        return str(error.value)

    messages = [
        refusal(lambda saved: saved["param_groups"][1].update(format_version=65)),
        refusal(lambda saved: saved["param_groups"][1].update(amsgrad=0.5)),
        refusal(lambda saved: saved["param_groups"].pop()),
        refusal(lambda saved: saved["param_groups"][1]["params"].pop()),
        refusal(lambda saved: saved["state"][2].update(exp_avg=torch.ones(2))),
        refusal(lambda saved: saved["state"][3].update(step=-1)),
        refusal(lambda saved: None, FusedLion),
        refusal(lambda saved: saved.pop("state")),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
FusedAdam: format_version: expected at most 64 (upgrade torchops_ds to load this), got 65
FusedAdam: amsgrad: expected True or False, got 0.5
FusedAdam: state_dict['param_groups']: expected 2 groups, got 1
FusedAdam: state_dict['param_groups'][1]: expected 2 parameters, got 1
FusedAdam: state_dict['state'][2]['exp_avg']: expected shape [3] (like its parameter), got [2]
FusedAdam: state_dict['state'][3]['step']: expected a finite number >= 0, in float32, got -1.0
FusedAdam: state_dict['state'][0]: expected the keys ['step', 'exp_avg', 'exp_avg_sq'], got ['step', 'exp_avg']
FusedAdam: state_dict: expected an optimizer's, with the keys 'state' and 'param_groups', got ['param_groups']""",
    )


@pytest.mark.parametrize("make", [FusedAdam, FusedLion, FusedLamb])
@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_format_1_still_resumes(make, mode):
    """The file holds what the first release stored after three steps, and had after six."""
    stored = torch.load(Path(__file__).with_name("format_1.pt"))[make.__name__, mode]
    params = [torch.nn.Parameter(value) for value in stored["params"]]
    optimizer = make(two_groups(params), stochastic_rounding=False)  # the default of that release
    optimizer.load_state_dict(stored["state_dict"])
    for grads in stored["grads"]:
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = grad
        optimizer.step()
    # Only the stored values are promised, and not the random bits of later steps.
    rtol, atol = (2**-5, 2**-7) if mode == "stochastic" else (1e-6, 1e-7)
    torch.testing.assert_close(snapshot(optimizer), stored["result"], rtol=rtol, atol=atol)
