"""Any use of a stand-in, or of a model that has some, gives the right value or our error."""

import copy
import io
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tests.support import stand_ins
from tests.support.steps import assert_same_bits
from tests.support.training import holds_a_gradient
from tests.support.worker import Worker
from torchops_ds.optim import FusedSGD

each_kind = pytest.mark.parametrize("kind", ["offloaded", "used"])
OFFLOAD = {"cpu_offload": True, "offload_gradients": True}


@pytest.fixture(scope="module")
def worker():
    """A crash or a hang there fails one test."""
    with Worker() as worker:
        yield worker


@each_kind
def test_every_method_setter_and_protocol_of_a_tensor(worker, kind):
    faults, count = worker.run(stand_ins.faults_of_every_method, kind, "cpu")
    assert faults == [] and count > 5000


@each_kind
@pytest.mark.parametrize("samples", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_every_op_of_torchs_op_db(worker, kind, samples):
    faults, count = worker.run(stand_ins.faults_of_every_op, kind, "cpu", samples)
    assert faults == [] and count > 2000


def offloaded(device, factor, dtype=torch.float32):
    param = nn.Parameter(torch.zeros(4, dtype=dtype, device=device))
    optimizer = FusedSGD([param], lr=1, **OFFLOAD)
    (param * factor).sum().backward()
    return param, optimizer


def test_an_assignment_to_data_reaches_the_step(device):
    param, optimizer = offloaded(device, 100)
    param.grad.data = param.grad.data.clamp(-1, 1)
    optimizer.step()
    assert param.tolist() == [-1] * 4


def test_data_is_an_alias_and_the_gradient_leaves_again_once_its_owner_lets_go(device):
    param, optimizer = offloaded(device, 100)
    param.grad.data = flat = torch.ones(4, device=device)
    for _ in range(2):
        param.sum().backward()
    assert flat.tolist() == [3] * 4 and holds_a_gradient(param)
    del flat
    param.sum().backward()
    assert not holds_a_gradient(param)
    optimizer.step()
    assert param.tolist() == [-4] * 4


def test_an_edit_that_depends_on_the_dtype_goes_by_the_gradients(device):
    param, _ = offloaded(device, torch.inf, torch.float16)
    assert param.grad.nan_to_num_().tolist() == [65504] * 4


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"torchops_ds" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


CONVERSIONS = {
    "float": nn.Module.float,
    "the same dtype": nn.Module.bfloat16,
    "cpu": nn.Module.cpu,
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "share_memory": nn.Module.share_memory,
    "deepcopy": copy.deepcopy,
    "save": _saved_and_loaded,
}


@contextmanager
def swapping(is_on=True):
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(is_on)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def converted_after_a_step(kind, device, conversion, swaps):
    """The weights after it, and the gradients of another pass. `kind` "plain" is the reference."""

    def backward(model):
        (model.weight.square().sum() + model.bias.sum()).backward()

    torch.manual_seed(0)
    model = nn.Conv2d(2, 3, 2).to(device, torch.bfloat16)
    options = OFFLOAD if kind == "offloaded" else {}
    optimizer = FusedSGD(model.parameters(), lr=0.5, stochastic_rounding=False, **options)
    if kind == "used":
        with optimizer.step_in_backward():
            backward(model)
    else:
        backward(model), optimizer.step(), optimizer.zero_grad(set_to_none=False)
    with swapping(swaps):
        model = CONVERSIONS[conversion](model)
    backward(model)
    return [each.to("cpu", copy=True) for p in model.parameters() for each in (p.data, p.grad)]


@each_kind
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_model_is_moved_cast_copied_and_saved(device, kind, conversion, swaps):
    results = (converted_after_a_step(k, device, conversion, swaps) for k in (kind, "plain"))
    assert_same_bits(*results)


@each_kind
def test_a_model_goes_to_the_meta_device_and_is_made_empty(kind):
    for convert in (lambda model: model.to("meta"), lambda model: model.to_empty(device="cpu")):
        model = nn.Linear(2, 2)
        optimizer = FusedSGD(model.parameters(), **OFFLOAD)
        with optimizer.step_in_backward() if kind == "used" else torch.enable_grad():
            model.weight.sum().backward()
        assert convert(model).weight.grad.shape == (2, 2)


def test_a_used_gradient_is_still_refused_after_a_cast():
    model = nn.Linear(2, 2)
    with FusedSGD(model.parameters()).step_in_backward():
        model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="used and freed"):
        nn.utils.clip_grad_norm_(model.double().parameters(), 1.0)


@pytest.mark.parametrize("reset", [False, True])
def test_torchs_optimizer_can_take_over_when_ours_is_gone(reset):
    param = nn.Parameter(torch.zeros(2))
    with FusedSGD([param], lr=1).step_in_backward():
        param.sum().backward()
    theirs = torch.optim.SGD([param], lr=1)
    if reset:
        theirs.zero_grad(set_to_none=False)
    for _ in range(2):
        param.sum().backward()
    theirs.step()
    assert param.tolist() == [-3, -3]
