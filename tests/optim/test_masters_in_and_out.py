"""From a float32 model to masters, and back."""

import pytest
import torch
from torch import nn

from tests.support.steps import assert_same_bits
from tests.support.training import each_optimizer, snapshot, train
from torchops_ds.optim import FusedAdam


def tied_model(device):
    """With a tied weight, a frozen one, and buffers of both kinds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device)
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False).zero_()
    return model


def cast(make, device, dtype=torch.bfloat16, **options):
    model = tied_model(device)
    weights = model.state_dict()
    trained = [param for param in model.to(dtype).parameters() if param.requires_grad]
    return model, weights, make(trained, **{"master_weights": True, **options})


def test_a_run_with_masters_is_the_float32_run(device, any_class):
    model, weights, optimizer = cast(any_class, device)
    optimizer.set_master_weights(model, weights)
    assert_same_bits(optimizer.fp32_state_dict(model), weights)

    wide_model, _, wide = cast(any_class, device, torch.float32)
    for seed in range(3):
        train(optimizer, [seed])
        for narrow, param in zip(model.parameters(), wide_model.parameters(), strict=True):
            param.grad = None if narrow.grad is None else narrow.grad.float()
        wide.step()
    result = optimizer.fp32_state_dict(model)
    assert_same_bits(result, wide_model.state_dict())
    assert result["0.weight"] is result["2.weight"] and not result["0.weight"].requires_grad
    tied_model(device).load_state_dict(result)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_later_weights_replace_the_earlier_and_keep_the_moments(device, make, dtype):
    model, weights, optimizer = cast(make, device, dtype)
    before = snapshot(train(optimizer, [0]))
    weights = {name: value.cpu() + 1 for name, value in weights.items() if name != "2.weight"}
    optimizer.set_master_weights(model, weights)
    state = snapshot(optimizer)[0]
    wanted = weights["0.weight"]
    assert_same_bits(state, {**before[0], "p": wanted.to(dtype), "master_param": wanted})


def test_an_edited_weight_wins_over_its_master_and_the_result_is_a_copy(device):
    model, weights, optimizer = cast(FusedAdam, device)
    optimizer.set_master_weights(model, weights)
    model[0].weight.data[0, 0] = 8
    result = optimizer.fp32_state_dict(model)["0.weight"]
    train(optimizer, [0])
    weights["0.weight"][0, 0] = 8
    assert_same_bits(result, weights["0.weight"])


def test_without_masters_the_weights_are_widened(device):
    model, _, optimizer = cast(FusedAdam, device, master_weights=False)
    result = train(optimizer, [0]).fp32_state_dict(model)
    assert_same_bits(result, model.float().state_dict())


def test_what_is_refused_changes_nothing():
    model, weights, optimizer = cast(FusedAdam, "cpu")
    weights, before = {name: value + 1 for name, value in weights.items()}, snapshot(optimizer)
    for message, arguments in {
        "expected float32 .take the state_dict before": (model, dict(model.named_parameters())),
        "expected the key '0.weight'": (model, {f"module.{k}": v for k, v in weights.items()}),
        r"weights\['1.bias'\]: expected shape \[4\]": (model, {**weights, "1.bias": torch.ones(1)}),
        "expected one with parameters of this optimizer": (tied_model("cpu"), weights),
        "model: expected a torch.nn.Module, got dict": (weights, weights),
        "weights: expected a model's state_dict, got Sequential": (model, model),
    }.items():
        with pytest.raises(ValueError, match=f"FusedAdam.set_master_weights: .*{message}"):
            optimizer.set_master_weights(*arguments)
    assert_same_bits(snapshot(optimizer), before)
    for options in ({"master_weights": False}, {"dtype": torch.float32}):
        model, weights, optimizer = cast(FusedAdam, "cpu", **options)
        with pytest.raises(ValueError, match="16-bit parameters and master_weights=True"):
            optimizer.set_master_weights(model, weights)
