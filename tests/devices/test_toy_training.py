"""The optimizers on a PrivateUse1 device, beside the CPU kernels."""

import contextlib
import io
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.training import each_optimizer_in_time
from torchops_ds.optim import FusedAdam, FusedLamb, SwappedAdam

OPTIONS = {
    "plain": (torch.float32, {}),
    "clipping": (torch.float32, {"max_grad_norm": 0.1}),
    "maximize": (torch.float32, {"maximize": True}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "float16": (torch.float16, {}),
    "masters": (torch.bfloat16, {"master_weights": True, "max_grad_norm": 0.1}),
    "stochastic rounding": (torch.bfloat16, {"stochastic_rounding": True}),
    "float64": (torch.float64, {"max_grad_norm": 0.1}),
}


@contextlib.contextmanager
def float64_if(wanted):
    torch.ops.toy.allow_float64(wanted)
    try:
        yield
    finally:
        torch.ops.toy.allow_float64(False)


def build(kind, device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)).to(device, dtype)
    lr = 0.2 if kind is FusedLamb else 0.02
    return model, kind(model.parameters(), **{"lr": lr, "weight_decay": 0.01, **options})


def loss_of(model):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(1)).to(model[0].weight)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def tensors_of(model, optimizer):
    states = [{"param": param, **optimizer.state[param]} for param in model.parameters()]
    assert {x.device for state in states for x in state.values()} == {model[0].weight.device}
    return [{name: x.detach().cpu().clone() for name, x in state.items()} for state in states]


def train(model, optimizer, steps, step=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        (step or optimizer.step)()
    return tensors_of(model, optimizer)


def train_beside_the_cpu(kind, dtype, options):
    with float64_if(dtype == torch.float64):
        model, optimizer = build(kind, "toy", dtype, **options)
        twin, twin_optimizer = build(kind, "cpu", dtype, **options)
        first = loss_of(model).item()
        for step in range(20):
            optimizer.zero_grad()
            loss_of(model).backward()
            # Each step from the same values, so that a last bit cannot grow.
            twin.load_state_dict(model.state_dict())
            twin_optimizer.load_state_dict(optimizer.state_dict())
            for param, other in zip(model.parameters(), twin.parameters(), strict=True):
                other.grad = param.grad.cpu()
            transfers = torch.ops.toy.transfers()
            optimizer.step()
            if step > 0 or not optimizer.param_groups[0]["rounding_seed"]:  # it reads the weights
                assert torch.ops.toy.transfers() == transfers, "the host waited for the device"
            twin_optimizer.step()
            torch.testing.assert_close(
                tensors_of(model, optimizer), tensors_of(twin, twin_optimizer)
            )
        return first, loss_of(model).item()


@each_optimizer_in_time
@pytest.mark.parametrize("name", OPTIONS)
def test_a_model_trains_as_on_the_cpu_and_the_host_never_waits(toy, kind, name):
    first, last = toy.run(train_beside_the_cpu, kind, *OPTIONS[name])
    assert last > 1.1 * first if name == "maximize" else last < 0.9 * first


def weights_after_training(kind, dtype, **options):
    model, optimizer = build(kind, "toy", dtype, **options)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return [param.detach().cpu() for param in model.parameters()]


@pytest.mark.parametrize("name", ["clipping", "masters", "stochastic rounding"])
def test_swapped_adam_equals_fused_adam(toy, tmp_path, name):
    dtype, options = OPTIONS[name]
    swapped = toy.run(weights_after_training, SwappedAdam, dtype, swap_dir=tmp_path, **options)
    fused = toy.run(weights_after_training, FusedAdam, dtype, **options)
    torch.testing.assert_close(swapped, fused, rtol=0, atol=0)


def misuse_the_device():
    tensor = torch.ones(3, device="toy")
    with pytest.raises(TypeError, match="no float64"):
        tensor.double()
    transfers = torch.ops.toy.transfers()
    tensor.sum().item()
    return tensor.data_ptr() >> 54, torch.ops.toy.transfers() - transfers


def test_the_device_has_its_own_addresses_no_float64_and_counts_waits(toy):
    assert toy.run(misuse_the_device) == (1, 1)


# Dynamo 2.16 prints the parameters for a guard, and torch prints through float64.
@mock.patch.object(torch.nn.Parameter, "__repr__", object.__repr__)
def scheduled(kind, device, compiled):
    model, optimizer = build(kind, device, max_grad_norm=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, fullgraph=True, backend="aot_eager") if compiled else None
    for _ in range(3):
        result = train(model, optimizer, 1, step)
        scheduler.step()
    return result, optimizer.last_grad_norm.cpu()


@each_optimizer_in_time
def test_a_compiled_step_with_a_schedule(toy, kind):
    torch.testing.assert_close(toy.run(scheduled, kind, "toy", True), scheduled(kind, "cpu", False))


def scaled(kind):
    model, optimizer = build(kind, "toy", lr=torch.tensor(0.01).to("toy"), max_grad_norm=0.1)
    # GradScaler itself computes in float64.
    with float64_if(True):
        scaler = torch.amp.GradScaler("toy", init_scale=1024)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    return tensors_of(model, optimizer), scaler.get_scale()


@each_optimizer_in_time
def test_grad_scaler_and_an_lr_on_the_device(toy, kind):
    expected = train(*build(kind, "cpu", lr=0.01, max_grad_norm=0.1), 2)
    torch.testing.assert_close(toy.run(scaled, kind), (expected, 512.0))


def resumed_from_the_cpu(kind):
    source, source_optimizer = build(kind, "cpu")
    train(source, source_optimizer, 2)
    file = io.BytesIO()
    torch.save((source.state_dict(), source_optimizer.state_dict()), file)
    model, optimizer = build(kind, "toy")
    for target, saved in zip(
        (model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        target.load_state_dict(saved)
    return train(model, optimizer, 2)


@each_optimizer_in_time
def test_a_checkpoint_from_the_cpu_resumes(toy, kind):
    torch.testing.assert_close(toy.run(resumed_from_the_cpu, kind), train(*build(kind, "cpu"), 4))


def split_over(kind, devices):
    params = [nn.Parameter(torch.linspace(1, 2 + i, 5).to(name)) for i, name in enumerate(devices)]
    optimizer = kind(params, lr=0.1, max_grad_norm=0.1)
    for param in params:
        param.grad = param.detach().sin()
    optimizer.step()
    values = [x.detach().cpu() for p in params for x in (p, *optimizer.state[p].values())]
    return values, optimizer.last_grad_norm.cpu()


@each_optimizer_in_time
@pytest.mark.parametrize("devices", [("toy", "cpu", "toy"), ("cpu", "toy", "cpu")], ids="-".join)
def test_one_norm_spans_two_devices(toy, kind, devices):
    torch.testing.assert_close(toy.run(split_over, kind, devices), split_over(kind, ["cpu"] * 3))
