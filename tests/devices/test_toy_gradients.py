"""Offloaded gradients, and resuming, on a device whose copies finish as late as they may."""

import gc
from unittest import mock

import pytest
import torch

from tests.optim import test_random_bits, test_stand_ins
from tests.support import loops, stand_ins
from tests.support.steps import assert_same_bits
from tests.support.training import OPTIMIZERS, SEVEN_BYTES
from torchops_ds._gradients import mover
from torchops_ds._step import backward_pass
from torchops_ds.optim import FusedAdam, FusedAdamW, FusedSGD

from .test_toy_offload import MIB, late_copies
from .test_toy_training import float64_if

OFFLOAD = {"cpu_offload": True, "offload_gradients": True, "buffer_bytes": 64 << 10}


def like_torch(between, scaling=False, reentrant=None, **options):
    def run(device, kind, **options):
        model = loops.Model(reentrant).to(device)
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-4, **options)
        return loops.train(
            model, optimizer, between, torch.amp.GradScaler(device) if scaling else None
        )

    with late_copies(), float64_if(scaling):
        loops.assert_close(
            run("toy", FusedAdamW, **OFFLOAD, **options), run("cpu", torch.optim.AdamW)
        )


@pytest.mark.parametrize("between", loops.BETWEEN)
def test_an_unchanged_loop_gives_torchs_weights(toy, between):
    toy.run(like_torch, between)


@pytest.mark.parametrize("fused", [True, False])
def test_with_a_grad_scaler(toy, fused):
    toy.run(like_torch, "clip_grad_norm_", True, fused=fused)


@pytest.mark.parametrize("reentrant", [True, False])
def test_with_checkpointing(toy, reentrant):
    toy.run(like_torch, "clip_grad_norm_", reentrant=reentrant)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["offloaded", "used"])
def test_every_method_of_a_stand_in(toy, kind):
    assert toy.run(stand_ins.faults_of_every_method, kind, "toy")[0] == []


@pytest.mark.parametrize("kind", ["offloaded", "used"])
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("conversion", ["float", "cpu"])
def test_a_model_with_stand_ins_is_moved_and_cast(toy, kind, conversion, swaps):
    run = test_stand_ins.converted_after_a_step
    assert_same_bits(*(toy.run(run, each, "toy", conversion, swaps) for each in (kind, "plain")))


def test_an_assignment_to_data(toy):
    toy.run(test_stand_ins.test_an_assignment_to_data_reaches_the_step, "toy")


def moves_after(setback):
    return test_random_bits.moves(test_random_bits.SETBACKS[setback], "toy")


@pytest.mark.parametrize("setback", test_random_bits.SETBACKS)
def test_counts_that_go_back_on_the_device(toy, setback):
    test_random_bits.assert_binomial(toy.run(moves_after, setback))


def peaks_of_two_passes():
    """In gradients of the one large parameter."""
    layer = torch.nn.Linear(1024, 1024, bias=False).to("toy")
    peaks = []
    with FusedSGD(layer.parameters(), **{**OFFLOAD, "buffer_bytes": MIB}), late_copies():
        for _ in range(2):
            gc.collect()
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
            layer(torch.ones(1, 1024).to("toy")).sum().backward()
            assert layer.weight.grad[0, 0].item() == len(peaks) + 1
            peaks.append(round((torch.accelerator.max_memory_allocated() - before) / (4 * MIB)))
    return peaks


def test_a_second_pass_makes_no_second_copy_of_a_gradient(toy):
    assert toy.run(peaks_of_two_passes) == [1, 1]


def with_a_workspace_for_its_gradient():
    workspace = torch.zeros(4).to("toy")

    class Reusing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: workspace.copy_(grad))

    param = torch.nn.Parameter(torch.zeros(4).to("toy"))
    with FusedSGD([param], **OFFLOAD), late_copies():
        for factor in (1, 2, 4):
            (Reusing.apply(param) * factor).sum().backward()
        workspace.zero_()
        return param.grad.tolist()


def test_a_gradient_that_its_maker_writes_to_again_is_copied(toy):
    assert toy.run(with_a_workspace_for_its_gradient) == [7] * 4


def late(values):
    """On the device they are NaN until the current stream has been waited for."""
    grad = torch.full(values.shape, torch.nan, dtype=values.dtype).to("toy")
    return grad.copy_(values.pin_memory(), non_blocking=True)


def deliver(param, grad):
    """As FSDP2 does. Autograd would first copy the gradient, which this device waits for."""
    param.grad = grad if param.grad is None else param.grad.add_(grad)
    for hook in param._post_accumulate_grad_hooks.values():
        hook(param)


def sums_equal_the_cpus(kind, **store):
    """Of tensors that take several loads, part of one, and none."""
    torch.manual_seed(0)
    values = [torch.randn(shape).bfloat16() for shape in [(150, 211), (70,), (0, 3), (90, 131), ()]]
    ours, theirs = (
        [torch.nn.Parameter(x.to(d, copy=True)) for x in values] for d in ("toy", "cpu")
    )
    for param in theirs:
        param.grad_dtype = torch.float32
    options = {"lr": 0.01, **SEVEN_BYTES}
    with late_copies(), kind(ours, **options, **OFFLOAD, **store) as optimizer:
        plain = kind(theirs, **options)
        for _ in range(2):
            for _ in range(3):
                grads = [torch.randn(x.shape).bfloat16() for x in values]
                for param, grad in zip(ours, grads, strict=True):
                    deliver(param, late(grad))
                torch.autograd.backward(theirs, [grad.float() for grad in grads])
            for each in (optimizer, plain):
                each.step(), each.zero_grad()
            assert_same_bits([param.cpu() for param in ours], theirs)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_class_steps_by_the_float32_sum(toy, tmp_path, kind):
    toy.run(sums_equal_the_cpus, kind)
    toy.run(sums_equal_the_cpus, kind, swap_dir=tmp_path)


def without_a_wait(which):
    def copy_to_host(stream, ready, to, source):
        if which != "for the gradient":
            stream.wait_event(ready)
        before = stream.record_event()
        to.copy_(source, non_blocking=True)
        return before if which == "for its copy" else stream.record_event()

    patches = mock.patch.object(mover, "copy_to_host", copy_to_host)
    if which == "for the threads":
        patches = mock.patch.object(mover.HostSum, "wait")
    optimizer = FusedSGD([param := torch.nn.Parameter(torch.zeros(50).to("toy"))], **OFFLOAD)
    deliver(param, late(torch.zeros(50)))  # the first one waits, to see if the device has streams
    param.grad.zero_(), optimizer.zero_grad()
    with optimizer, late_copies(), patches:
        deliver(param, late(values := torch.randn(50)))
        return param.grad.cpu().equal(values)


@pytest.mark.parametrize("which", ["for the gradient", "for its copy", "for the threads"])
def test_each_wait_is_needed(toy, which):
    assert toy.run(without_a_wait, None) and not toy.run(without_a_wait, which)


def with_a_copy_that_fails():
    optimizer = FusedSGD([param := torch.nn.Parameter(torch.ones(3).to("toy"))], lr=1, **OFFLOAD)
    with mock.patch.object(mover, "copy_to_host", side_effect=MemoryError):
        param.sum().backward()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="did not reach the host"):
                optimizer.step()
    optimizer.zero_grad()
    param.sum().backward()
    optimizer.step()
    return param.cpu().tolist()


def test_a_gradient_that_is_lost_on_its_way_is_never_used(toy):
    assert toy.run(with_a_copy_that_fails) == [0, 0, 0]


def peak_of(count):
    """The device's peak beyond the weights, with accumulation and clipping."""
    params = [torch.nn.Parameter(torch.ones(MIB).bfloat16().to("toy")) for _ in range(count)]
    optimizer = FusedAdam(params, **SEVEN_BYTES, **{**OFFLOAD, "buffer_bytes": 8 * MIB})
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with late_copies():
        for _ in range(3):
            sum(param[:4].sum() for param in params).backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
    return torch.accelerator.max_memory_allocated() - before


def test_the_device_holds_a_few_gradients_however_many_there_are(toy):
    assert toy.run(peak_of, 24) <= 8 * 2 * MIB


def resumed_as_lightning_does(**store):
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    params = [torch.nn.Parameter(torch.ones(MIB).bfloat16().to("toy")) for _ in range(8)]
    with FusedAdam(params, **SEVEN_BYTES, **store) as optimizer, late_copies():
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.load_state_dict(saved := optimizer.state_dict())
        assert {type(state) for state in saved["state"].values()} == {dict}
        arrays, before = (
            [*optimizer.state[params[0]].values()],
            torch.accelerator.memory_allocated(),
        )
        torch.accelerator.reset_peak_memory_stats()
        _optimizer_to_device(optimizer, params[0].device)
        assert [*map(id, optimizer.state[params[0]].values())] == [*map(id, arrays)]
        return torch.accelerator.max_memory_allocated() - before


def test_lightning_cannot_move_the_state_to_the_device(toy, tmp_path):
    assert toy.run(resumed_as_lightning_does, cpu_offload=True) <= MIB
    assert toy.run(resumed_as_lightning_does, cpu_offload=True, swap_dir=tmp_path) <= MIB


def stepped_as_under_fsdp2(wait):
    """It calls the hooks on a stream of its own, and need not wait for that when the pass ends."""
    param, side = torch.nn.Parameter(torch.ones(4).to("toy")), torch.Stream("toy")

    def reduce(_):
        with side:
            deliver(param, late(torch.ones(4)))

    loss = torch.ones((), requires_grad=True) * 2
    loss.register_hook(reduce)
    streams = backward_pass._stream_or_device if wait else lambda device: device
    with (
        late_copies(),
        mock.patch.object(backward_pass, "_stream_or_device", streams),
        FusedSGD([param], lr=0.25).step_in_backward(),
    ):
        loss.backward()
    return param.cpu().eq(0.75).all().item()


def test_the_last_bucket_of_a_step_inside_backward_waits_for_its_own_stream(toy):
    assert toy.run(stepped_as_under_fsdp2, True) and not toy.run(stepped_as_under_fsdp2, False)
