"""`offload_gradients=True` in loops that know nothing of it. tests/devices has its streams."""

import copy
import gc
import io
import weakref
from unittest import mock

import pytest
import torch

from tests.support.loops import BETWEEN, Model, assert_close, train
from tests.support.process import run_python
from tests.support.steps import assert_same_bits
from tests.support.training import OPTIMIZERS, SEVEN_BYTES, holds_a_gradient
from torchops_ds._gradients import offload
from torchops_ds._gradients.on_host import HostGradient
from torchops_ds.optim import FusedAdam, FusedAdamW, FusedSGD
from torchops_ds.zenflow import AdamWorker

OFFLOAD = {"cpu_offload": True, "offload_gradients": True, "buffer_bytes": 64 << 10}
ADAM = {"lr": 0.01, "eps": 1e-4}


def ours_and_torchs(device, reentrant=None, **options):
    ours, theirs = Model(reentrant).to(device), Model(reentrant).to(device)
    optimizer = FusedAdamW(ours.parameters(), **ADAM, **OFFLOAD, **options)
    return (ours, optimizer), (theirs, torch.optim.AdamW(theirs.parameters(), **ADAM))


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_unchanged_loop_gives_torchs_weights(device, between, set_to_none):
    runs = ours_and_torchs(device)
    assert_close(*(train(*run, between, set_to_none=set_to_none) for run in runs))


@pytest.mark.parametrize("between", ["nothing", "clip_grad_norm_"])
@pytest.mark.parametrize("fused", [True, False])
def test_with_a_grad_scaler_that_skips_a_step(device, between, fused):
    runs = ours_and_torchs(device, fused=fused)
    ours, theirs = (train(*run, between, torch.amp.GradScaler(device.type)) for run in runs)
    assert_close(ours, theirs)
    assert ours[1][-1] == 2**15


@pytest.mark.parametrize("reentrant", [True, False])
def test_with_checkpointing(device, reentrant):
    assert_close(*(train(*run, "clip_grad_norm_") for run in ours_and_torchs(device, reentrant)))


def test_with_a_compiled_model(device, fresh_compiler):
    (model, optimizer), theirs = ours_and_torchs(device)
    for layer in model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert_close(train(model, optimizer, "clip_grad_norm_"), train(*theirs, "clip_grad_norm_"))


def test_with_backward_and_the_step_in_a_compiled_function(fresh_compiler):
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = FusedSGD([param], lr=0.25, **OFFLOAD)

    @torch.compile(backend="eager")
    def step():
        for _ in range(2):
            param.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    assert param.tolist() == [0, 0, 0]


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedSGD])
@pytest.mark.parametrize("in_file", [False, True])
def test_every_class_gives_the_bits_of_its_plain_step(device, tmp_path, kind, in_file):
    def run(**store):
        model = Model().to(device)
        options = {"lr": 0.01, "state_dtype": torch.int8, "cpu_offload": True, **store}
        with kind(model.parameters(), **options) as optimizer:
            return train(model, optimizer)

    assert_same_bits(run(**OFFLOAD, swap_dir=tmp_path if in_file else None), run())


def test_max_grad_norm_is_clip_grad_norm(device):
    (model, optimizer), theirs = ours_and_torchs(device, max_grad_norm=0.5)
    weights, norms = train(*theirs, "clip_grad_norm_")
    assert_close(train(model, optimizer)[0], weights)
    assert_close(optimizer.last_grad_norm.cpu(), norms[-1])


def test_bfloat16_gradients_add_up_in_float32(device):
    param = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16, device=device))
    optimizer = FusedSGD([param], lr=1, master_weights=True, **OFFLOAD)
    for factor in (256.0, *[0.25] * 12):
        (param * factor).sum().backward()
    assert (param.grad.dtype, param.grad.device) == (torch.bfloat16, param.device)
    assert param.grad.norm().dtype == torch.bfloat16 and not holds_a_gradient(param)
    optimizer.step()
    assert optimizer.state[param]["master_param"].tolist() == [-259] * 4


def test_the_common_ops_never_bring_a_gradient_back(device):
    (model, optimizer), _ = ours_and_torchs(device)
    with mock.patch.object(HostGradient, "on_device", side_effect=AssertionError):
        for between in ("clip_grad_norm_", "largest element", "clip_grad_value_"):
            train(model, optimizer, between, torch.amp.GradScaler(device.type), set_to_none=False)
        assert model.head.bias.grad.data.norm(2).item() == 0


def test_a_gradient_that_the_user_keeps_stays_as_it_was_and_the_memory_is_used_again(device):
    param = torch.nn.Parameter(torch.ones(4, device=device))
    optimizer, kept, addresses = FusedSGD([param], **OFFLOAD), [], []
    for factor in (1.0, 2.0, 3.0):
        optimizer.zero_grad()
        (param * factor).sum().backward()
        addresses.append(param.grad.on_host().data_ptr())
        kept += [param.grad[1:], copy.deepcopy(param.grad)] if factor == 1 else []
    assert [each.tolist() for each in kept] == [[1] * 3, [1] * 4]
    assert addresses[0] != addresses[1] == addresses[2]
    torch.save(param.grad, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [3] * 4


@pytest.mark.parametrize(
    "use", [lambda g: g.data_ptr(), lambda g: g.view(torch.int32), torch.Tensor.t_]
)
def test_what_needs_its_memory_is_refused(use):
    optimizer = FusedSGD([param := torch.nn.Parameter(torch.ones(2, 3))], **OFFLOAD)
    param.sum().backward()
    with optimizer, pytest.raises(RuntimeError, match="offload_gradients: expected no use of a"):
        use(param.grad)


def test_a_gradient_with_a_graph_stays_and_autograd_grad_leaves_none():
    optimizer = FusedSGD([param := torch.nn.Parameter(torch.full((2,), 3.0))], lr=1, **OFFLOAD)
    assert torch.autograd.grad(param.sum(), param)[0].tolist() == [1, 1] and param.grad is None
    with pytest.warns(UserWarning, match="create_graph"):
        param.square().sum().backward(create_graph=True)
    assert torch.autograd.grad(param.grad.sum(), param)[0].tolist() == [2, 2]
    optimizer.step()
    assert param.tolist() == [-3, -3]


def test_parameters_that_are_added_unfrozen_cast_or_copied(device):
    first, frozen, added = (torch.nn.Parameter(torch.ones(3, device=device)) for _ in range(3))
    optimizer = FusedAdam([first, frozen.requires_grad_(False)], **OFFLOAD)
    optimizer.add_param_group({"params": [added]})
    first.sum().backward()
    frozen.requires_grad_()
    optimizer.zero_grad()
    first.data = first.data.bfloat16()
    for each in (optimizer, copy.deepcopy(optimizer)):
        params = [param for group in each.param_groups for param in group["params"]]
        sum(param.sum() for param in params).backward()
        assert [type(param.grad) for param in params] == [HostGradient] * 3
        each.step()


@pytest.mark.parametrize("end", ["close", "drop"])
def test_the_hooks_go_with_the_optimizer(end):
    optimizer = FusedSGD([param := torch.nn.Parameter(torch.ones(3))], **OFFLOAD)
    param.sum().backward()
    gc.disable()
    try:
        memory, param.grad = weakref.ref(param.grad.total.memory), None
        optimizer.close() if end == "close" else (optimizer := None)
        assert memory() is None
    finally:
        gc.enable()
    param.sum().backward()
    assert holds_a_gradient(param)


def test_together_with_the_step_inside_backward(device):
    (model, optimizer), (twin, plain) = ours_and_torchs(device)
    for step in (0, 2):
        model(step).backward(), twin(step).backward(), twin(step + 1).backward()
        with optimizer.step_in_backward():
            model(step + 1).backward()
        plain.step(), plain.zero_grad()
    assert_close([*model.parameters()], [*twin.parameters()])


def test_without_room_on_the_host_backward_raises_and_no_weight_has_changed():
    (model, optimizer), (twin, _) = ours_and_torchs("cpu")
    with (
        mock.patch.object(offload, "HostMemory", lambda _: torch.empty(1 << 60)),
        pytest.raises(RuntimeError, match=r"allocate|overflow"),
    ):
        model(0).backward()
    assert_same_bits([*model.parameters()], [*twin.parameters()])
    optimizer.zero_grad()
    assert_close(train(model, optimizer), train(*ours_and_torchs("cpu")[1]))


def test_bad_combinations_name_the_way_out(tmp_path):
    params = [torch.ones(1, requires_grad=True)]
    for kind, options in ((FusedAdam, {}), (FusedAdam, {"swap_dir": tmp_path}), (AdamWorker, {})):
        with pytest.raises(ValueError, match="offload_gradients: expected cpu_offload=True"):
            kind(params, offload_gradients=True, **SEVEN_BYTES, **options)
    with pytest.raises(ValueError, match="offload_gradients: expected an argument of the constr"):
        FusedAdam([{"params": params, "offload_gradients": True}], cpu_offload=True)


@pytest.mark.parametrize(("ranks", "threads"), [("2", 4), ("16", 1), (None, 1)])
def test_under_torchrun_offloading_takes_its_share_of_the_cores(ranks, threads):
    program = """
import os, torch
from torchops_ds._step.packed import PackedCall
from torchops_ds.optim import FusedAdam

os.sched_getaffinity, run = lambda _: set(range(8)), PackedCall.run
PackedCall.run = lambda *arguments: print(torch.get_num_threads()) or run(*arguments)
param = torch.ones(3)
param.grad = torch.ones(3)
FusedAdam([param], cpu_offload=True).step()
print(torch.get_num_threads())
"""
    environment = {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": ranks or ""}
    assert run_python("-c", program, env=environment).stdout.split() == [str(threads), "1"]
