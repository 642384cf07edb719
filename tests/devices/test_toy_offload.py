"""`cpu_offload=True` on a device whose copies finish as late as they may, beside the CPU."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch

from tests.support import products
from tests.support.steps import assert_same_bits
from tests.support.training import (
    MODES,
    MUON_VARIANTS,
    OPTIMIZERS,
    SEVEN_BYTES,
    Muon,
    params_of,
    through_a_file,
)
from torchops_ds._stores import transfer
from torchops_ds.optim import FusedAdam, FusedLamb, FusedSGD

from .test_toy_training import float64_if

SMALL_BUFFERS = {"cpu_offload": True, "buffer_bytes": 64 << 10}
MIB = 1 << 20


@contextlib.contextmanager
def late_copies():
    torch.ops.toy.finish_copies_late(True)
    try:
        yield
    finally:
        torch.accelerator.synchronize()
        torch.ops.toy.finish_copies_late(False)


def build(kind, device, dtype=torch.float32, **options):
    """Tensors of several buffers, of part of one and of nothing, in each layout."""
    torch.manual_seed(0)
    shapes = [(150, 211), (70,), (), (0, 3), (4, 3, 5, 7), (131, 90), (60, 300), (9, 5)]
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    values[4], values[5] = values[4].to(memory_format=torch.channels_last), values[5].t()
    values = [value.to(device) for value in values[:-1]] + values[-1:]
    values[6] = values[6][:, ::2]
    params = [torch.nn.Parameter(value) for value in values]
    groups = [{"params": params[:3], "weight_decay": 0.1}, {"params": params[3:], "lr": 0.03}]
    return kind(groups, **{"lr": 0.01, **options})


def give_late_grads(optimizer, seed, factor=1.0):
    """On the device they are NaN until the current stream is waited for."""
    generator = torch.Generator().manual_seed(seed)
    for param in params_of(optimizer):
        values = (torch.randn(param.shape, generator=generator) * factor).to(param.dtype)
        param.grad = torch.full(param.shape, torch.nan, dtype=param.dtype).to(param.device)
        param.grad.copy_(values.pin_memory(), non_blocking=True)


def contents(optimizer):
    """The weights as the current stream sees them."""
    return [
        {
            name: value.detach().to("cpu", copy=True)
            for name, value in {"p": param, **optimizer.state.get(param, {})}.items()
        }
        for param in params_of(optimizer)
    ]


def step_beside(optimizer, twin, seeds, step=None):
    for seed in seeds:
        give_late_grads(twin, seed)
        give_late_grads(optimizer, seed)
        (step or optimizer.step)()
        # The device adds up the norm in its own order.
        norm = optimizer.last_grad_norm
        twin.step(grad_norm=None if norm is None else norm.cpu())
        assert_same_bits(contents(optimizer), contents(twin))


def equals_the_cpu(kind, mode, **store):
    dtype, options = MODES[mode]
    twin = build(kind, "cpu", dtype, **options)
    with late_copies(), build(kind, "toy", dtype, **options, **SMALL_BUFFERS, **store) as optimizer:
        step_beside(optimizer, twin, range(3))
        if kind is FusedLamb:
            assert optimizer.get_lamb_coeffs() == twin.get_lamb_coeffs()
        if norm := optimizer.last_grad_norm:
            grads = [param.grad.double() for param in params_of(twin)]
            assert norm.device.type == "toy"
            assert float(norm) == pytest.approx(torch.nn.utils.get_total_norm(grads).item())
        return {x.device.type for state in optimizer.state.values() for x in state.values()}


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedSGD])
@pytest.mark.parametrize("mode", MODES)
def test_the_bits_are_those_of_a_plain_step(toy, kind, mode):
    assert toy.run(equals_the_cpu, kind, mode) == {"cpu"}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["stochastic", "masters", "seven_bytes"])
def test_so_are_they_with_the_state_in_a_file(toy, tmp_path, kind, mode):
    assert toy.run(equals_the_cpu, kind, mode, swap_dir=tmp_path) == {"cpu"}


@pytest.mark.parametrize("in_a_file", [False, True])
def test_so_are_those_of_muons_variants(toy, tmp_path, in_a_file):
    kind, store = (
        functools.partial(Muon, **MUON_VARIANTS),
        {"swap_dir": tmp_path} if in_a_file else {},
    )
    assert toy.run(equals_the_cpu, kind, "seven_bytes", **store) == {"cpu"}


def bytes_that_muon_sends_to_the_host():
    """For each parameter, in 7 bytes."""
    param, sent = torch.nn.Parameter(torch.ones(128, 256).bfloat16().to("toy")), []
    optimizer = Muon([param], **SEVEN_BYTES, cpu_offload=True)
    param.grad = torch.ones_like(param)
    optimizer.step()
    copy = torch.Tensor.copy_

    def counted(target, source, *others, **options):
        sent.append(source.nbytes if target.is_cpu and not source.is_cpu else 0)
        return copy(target, source, *others, **options)

    with mock.patch.object(torch.Tensor, "copy_", counted):
        optimizer.step()
    return sum(sent) / param.numel()


def test_only_muons_state_goes_to_the_host_and_no_workspace(toy):
    assert 2 < toy.run(bytes_that_muon_sends_to_the_host) < 2.01


def muon_equals_the_cpu(dtype, mode):
    with products.products_in(dtype):
        return equals_the_cpu(Muon, mode)


@pytest.mark.parametrize("dtype", products.DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["float32", "seven_bytes"])
def test_so_are_muons_with_each_dtype_of_products(toy, dtype, mode):
    assert toy.run(muon_equals_the_cpu, dtype, mode) == {"cpu"}


def without_a_wait(owner, name):
    with mock.patch.object(owner, name, lambda *_: None), pytest.raises(AssertionError):
        equals_the_cpu(FusedAdam, "float32")


def without_waiting_for(field):
    """As if the events of the copies down, or of those up, were dropped."""
    start, down = transfer._start, field == "arrived"

    def forgetful(stream, copies):
        copies = list(copies)
        event = start(stream, copies)
        return None if copies[0][0].is_cpu == down else event

    with mock.patch.object(transfer, "_start", forgetful), pytest.raises(AssertionError):
        equals_the_cpu(FusedAdam, "float32")


def test_each_wait_is_needed(toy):
    for name in ("begin", "end"):
        toy.run(without_a_wait, transfer.SideStreams, name)
    for field in ("arrived", "emptied"):
        toy.run(without_waiting_for, field)


def without_streams():
    with mock.patch.object(torch, "Stream", side_effect=RuntimeError("no streams")):
        return equals_the_cpu(FusedAdam, "seven_bytes")


def test_a_device_without_streams_copies_in_turn(toy):
    assert toy.run(without_streams) == {"cpu"}


def scaled(device, **store):
    optimizer = build(FusedAdam, device, lr=torch.tensor(0.01).to(device), **store)
    del optimizer.param_groups[1]["params"][-1]  # a scaler serves one kind of device
    with late_copies(), float64_if(True):
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for seed, factor in enumerate((1024, torch.inf, 512)):
            scaler.scale(torch.ones(()).to(device))
            give_late_grads(optimizer, seed, factor)
            scaler.step(optimizer)
            scaler.update()
        return contents(optimizer), int(optimizer.skipped_steps)


def test_grad_scaler(toy):
    found, skipped = toy.run(scaled, "toy", **SMALL_BUFFERS)
    assert_same_bits(found, toy.run(scaled, "cpu")[0])
    assert skipped == 1 and found[0]["step"] == 2


def edited_between_steps():
    options = {"master_weights": True}
    optimizer = build(FusedAdam, "toy", torch.bfloat16, **options, **SMALL_BUFFERS)
    twin = build(FusedAdam, "cpu", torch.bfloat16, **options)
    with late_copies():
        step_beside(optimizer, twin, [0])
        for each in (optimizer, twin):
            param = params_of(each)[0]
            param.data.mul_(2)
            state = each.state[param]
            state.update({name: value.to(param.device) for name, value in state.items()})
        step_beside(optimizer, twin, [1])
    return {x.device.type for state in optimizer.state.values() for x in state.values()}


def test_an_edited_weight_is_seen_and_moved_state_comes_back(toy):
    assert toy.run(edited_between_steps) == {"cpu"}


def handed_on(mode):
    dtype, options = MODES[mode]
    twin = build(FusedAdam, "cpu", dtype, **options)
    first, second = (build(FusedAdam, "toy", dtype, **options, **SMALL_BUFFERS) for _ in range(2))
    step_beside(first, twin, [0, 1])
    saved, plain = through_a_file(first), through_a_file(twin)
    assert saved["param_groups"] == plain["param_groups"]
    assert_same_bits(saved["state"], plain["state"])

    on_device = build(FusedAdam, "toy", dtype, **options)
    on_device.load_state_dict(saved)
    second.load_state_dict(on_device.state_dict())
    for param, other in zip(params_of(second), params_of(twin), strict=True):
        param.detach().copy_(other.detach())
    step_beside(second, twin, [2])
    third = copy.deepcopy(second)
    step_beside(third, twin, [3])
    assert all(x.is_cpu for state in third.state.values() for x in state.values())


@pytest.mark.parametrize("mode", ["masters", "seven_bytes"])
def test_checkpoints_do_not_show_it_and_copies_keep_it(toy, mode):
    toy.run(handed_on, mode)


# Dynamo 2.16 prints the parameters for a guard, and torch prints through float64.
@mock.patch.object(torch.nn.Parameter, "__repr__", object.__repr__)
def compiled_step():
    optimizer = build(FusedAdam, "toy", max_grad_norm=1.0, **SMALL_BUFFERS)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")
    with late_copies():
        step_beside(optimizer, build(FusedAdam, "cpu", max_grad_norm=1.0), range(3), step)


def test_a_compiled_step(toy):
    toy.run(compiled_step)


def failing_halfway():
    optimizer, twin = build(FusedAdam, "toy", **SMALL_BUFFERS), build(FusedAdam, "cpu")
    step_beside(optimizer, twin, [0])
    params_of(optimizer)[4].grad = None
    optimizer.param_groups[1]["eps"] = -1.0
    with pytest.raises(ValueError, match="eps"):
        optimizer.step()
    optimizer.param_groups[1]["eps"] = 1e-8
    optimizer.close()
    with (
        mock.patch.object(transfer, "_Buffer", side_effect=MemoryError),
        mock.patch.dict(optimizer.param_groups[1], params=[]),
        pytest.raises(MemoryError),
    ):
        optimizer.step()
    step_beside(optimizer, twin, [1])  # neither has changed anything

    live, serve = optimizer.state_dict(), optimizer._context.store._transfer._serve
    loads = iter([serve, serve])
    with (
        mock.patch.object(
            optimizer._context.store._transfer, "_serve", lambda load: next(loads, None)(load)
        ),
        pytest.raises(TypeError),
    ):
        optimizer.step()
    for use in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="a step began and did not end"):
            use()
    with pytest.raises(ValueError, match="no longer whole"):
        optimizer.load_state_dict(live)
    optimizer.load_state_dict(twin.state_dict())
    for param, other in zip(params_of(optimizer), params_of(twin), strict=True):
        param.detach().copy_(other.detach())
    step_beside(optimizer, twin, [2])


def test_a_step_that_stops_halfway_wants_a_checkpoint(toy):
    toy.run(failing_halfway)


def peak_of(in_backward, count, **store):
    """The device's peak in two steps, beyond the weights, and the pinned bytes."""
    params = [torch.nn.Parameter(torch.ones(2 * MIB).bfloat16().to("toy")) for _ in range(count)]
    optimizer = FusedAdam(params, lr=0.125, **SEVEN_BYTES, **store)
    torch.accelerator.reset_peak_memory_stats()
    before, pinned = torch.accelerator.memory_allocated(), torch.ops.toy.pinned_bytes()
    with late_copies():
        for _ in range(2):
            loss = sum(param[:4].sum() for param in params)
            if in_backward:
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert [param[0].item() for param in params] == pytest.approx([0.75] * count, abs=0.02)
    peak = torch.accelerator.max_memory_allocated() - before
    return peak, torch.ops.toy.pinned_bytes() - pinned


@pytest.mark.parametrize(
    ("in_backward", "offload", "most"), [(True, False, 5.1), (False, True, 4.1), (True, True, 2.0)]
)
def test_bytes_on_the_device(toy, in_backward, offload, most):
    store = {"cpu_offload": offload, "buffer_bytes": 8 * MIB}
    (small, _), (large, pinned) = (toy.run(peak_of, in_backward, n, **store) for n in (1, 3))
    assert most - 0.1 <= 2 + (large - small) / (4 * MIB) <= most + 1e-4
    assert small <= (most - 2) * 2 * MIB + (0 if offload else 64 * MIB) + 4 * MIB + 1024
    assert pinned <= 8 * MIB
