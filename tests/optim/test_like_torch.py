"""Our classes against torch.optim's, and on the inputs of torch's own tests."""

import copy

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    LIKE_TORCH,
    ElementwiseAdam,
    accepted,
    each_optimizer,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    torchs_class,
    train,
    two_groups,
)
from torchops_ds.optim import FusedAdagrad, FusedAdam, FusedSGD

each_like_torch = pytest.mark.parametrize("make", LIKE_TORCH, ids=lambda make: make.__name__)
TORCH_CLASSES = pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.Adam])


def transformer_losses(make, device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(16, 32), layer, torch.nn.Linear(32, 16))
    optimizer, losses = make(model.to(device).parameters()), []
    for _ in range(60):
        tokens = torch.randint(16, (8, 12)).to(device)
        loss = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens * 3) % 16)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@TORCH_CLASSES
def test_loss_curve_of_a_transformer(device, theirs):
    options = {"lr": 3e-3, "weight_decay": 0.01}
    expected = transformer_losses(lambda params: theirs(params, **options), device)
    options["adam_w_mode"] = theirs is torch.optim.AdamW
    losses = transformer_losses(lambda params: FusedAdam(params, **options), device)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize(
    ("view", "grad_layout"),
    [
        (lambda base: base, lambda grad: grad.mT.contiguous().mT),
        (lambda base: base.contiguous(memory_format=torch.channels_last), torch.Tensor.contiguous),
        (lambda base: base[..., ::2], torch.Tensor.contiguous),
    ],
    ids=["transposed gradient", "channels_last", "every second column"],
)
def test_strided_parameters(back_end, view, grad_layout):
    start, results = torch.randn(2, 3, 9, 38, device=back_end), []
    for make in (FusedAdam, torch.optim.AdamW):
        base = start.clone()
        param = torch.nn.Parameter(view(base))
        optimizer = make([param], lr=0.1, weight_decay=0.1)
        for step in range(3):
            param.grad = grad_layout(view(start).cos() + step)
            optimizer.step()
        results.append([base, param, *map(optimizer.state[param].get, ("exp_avg", "exp_avg_sq"))])
    torch.testing.assert_close(*results)


def torch_entry(theirs):
    from torch.testing._internal.common_optimizers import optim_db

    return next(entry for entry in optim_db if entry.optim_cls is theirs)


def torch_configurations(theirs):
    """Torch's test inputs; we are always what it calls capturable."""
    for case in torch_entry(theirs).optim_inputs_func(device="cuda"):  # the CPU's, and more
        yield {key: value for key, value in case.kwargs.items() if key != "capturable"}


def assert_like_torch(ours, theirs):
    """Only we count SGD's steps."""
    for mine, expected in zip(snapshot(ours), snapshot(theirs), strict=True):
        assert mine.keys() | {"step"} == expected.keys() | {"step"}
        torch.testing.assert_close({k: mine[k] for k in expected}, expected, check_device=False)


@pytest.mark.parametrize("make", [make for make in LIKE_TORCH if make.__name__.startswith("Fused")])
def test_torchs_configurations_give_torchs_values(back_end, make):
    theirs = torchs_class(make).func
    configurations = list(torch_configurations(theirs))
    assert len(configurations) >= 4
    for options in configurations:
        expected = theirs(parameters(back_end), **copy.deepcopy(options), foreach=False)
        options = {"weight_decay": expected.defaults["weight_decay"], **options}
        ours = make(parameters(back_end), **options)
        assert_like_torch(train(ours, range(7)), train(expected, range(7)))


@each_like_torch
@pytest.mark.parametrize("to_torch", [False, True])
def test_checkpoints_go_to_torchs_class_and_back(device, make, to_torch):
    ours, theirs = (kind(two_groups(parameters(device))) for kind in (make, torchs_class(make)))
    source, target = (ours, theirs) if to_torch else (theirs, ours)
    for param in params_of(source)[:3]:  # the last has no gradient yet
        param.grad = param.detach().sin()
    for _ in range(2):
        source.step()
    for param, value in zip(params_of(target), params_of(source), strict=True):
        param.data.copy_(value)
    target.load_state_dict(through_a_file(source))
    for optimizer in (ours, theirs):
        train(optimizer, range(3))
    if isinstance(ours, FusedSGD):
        for state in theirs.state.values():
            state.pop("step", None)  # torch keeps it, and does not count on
    assert_like_torch(ours, theirs)


def test_a_momentum_that_comes_and_goes(device):
    ours, theirs = (kind(parameters(device), 0.1, 0, 0.5) for kind in (FusedSGD, torch.optim.SGD))
    for seed, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5]):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, [seed])
        ours.load_state_dict(through_a_file(ours))
        assert_like_torch(ours, theirs)


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("buffer", [None, 10.0])
def test_a_momentum_buffer_that_is_put_into_the_state(device, tmp_path, in_a_file, buffer):
    ours = FusedSGD(parameters(device), 0.1, 0.9, 0.5, swap_dir=tmp_path if in_a_file else None)
    theirs = torch.optim.SGD(parameters(device), 0.1, 0.9, 0.5)
    for optimizer in (ours, theirs):
        for seed in range(2):
            param = params_of(optimizer)[0]
            optimizer.state[param]["momentum_buffer"] = buffer and torch.full_like(param, buffer)
            train(optimizer, [seed])
    assert_like_torch(ours, theirs)


def test_an_initial_accumulator_is_not_taken_for_steps(device):
    optimizer = FusedAdagrad(parameters(device), initial_accumulator_value=0.1)
    first, second, *_ = params_of(optimizer)
    first.grad = torch.ones_like(first)
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer))
    assert [optimizer.state[param]["step"] for param in (first, second)] == [1, 0]
    assert FusedAdagrad(torch.nn.LazyLinear(2).parameters()).state_dict()["state"] == {}


def test_a_momentum_buffer_of_none_has_not_begun(device):
    ours, theirs = (kind(parameters(device), 0.1, 0.9, 0.5) for kind in (FusedSGD, torch.optim.SGD))
    ours.load_state_dict({**theirs.state_dict(), "state": {0: {"momentum_buffer": None}}})
    assert_like_torch(train(ours, range(2)), train(theirs, range(2)))


@each_optimizer
def test_torchs_configurations_descend_and_resume(device, make):
    for options in torch_configurations(torch.optim.AdamW):
        options = accepted(make, **{k: v for k, v in options.items() if k != "amsgrad"})
        params, sign = parameters(device), -1 if options.get("maximize") else 1
        optimizer, losses = make(params, **options), []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(sum(param.square().sum() for param in params))
            (sign * losses[-1]).backward()
            optimizer.step()
        assert losses[-1] < losses[0]

        resumed = make(copy.deepcopy(params))
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_same_bits(snapshot(train(resumed, [0])), snapshot(train(optimizer, [0])))


@each_optimizer
def test_torchs_bad_inputs_are_refused(device, make):
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum

    refused = 0
    for case in torch_entry(torch.optim.AdamW).optim_error_inputs_func("cpu", torch.float32):
        given = case.optimizer_error_input
        options = set(given.kwargs)
        # Unlike torch, we take any mix of numbers and tensors.
        tensors = any(isinstance(x, torch.Tensor) for x in given.kwargs.get("betas", ()))
        if (
            tensors
            or ("betas" in options and make is ElementwiseAdam)  # a user declares no ranges
            or options & {"foreach", "fused", "capturable"}
            or options != accepted(make, **given.kwargs).keys()
        ):
            continue
        assert case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type):
            make(parameters(device) if given.params is None else given.params, **given.kwargs)
        refused += 1
    assert refused >= 4
