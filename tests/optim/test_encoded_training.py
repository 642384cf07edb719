"""8-bit state and extra bits beside float32 Adam, and in every store."""

import pytest
import torch

from tests.support.kernels import EVERY_KERNEL, INSTRUCTION_SETS, threads, using
from tests.support.steps import assert_same_bits
from tests.support.training import (
    OPTIMIZERS,
    SEVEN_BYTES,
    Muon,
    Prodigy,
    each_optimizer,
    give_grads,
    ones,
    params_of,
    snapshot,
    train,
)
from torchops_ds.optim import FusedAdam, FusedLamb
from torchops_ds.zenflow import AdamWorker

SIZE, LR = 4096, 1e-3


def positions(gradients, device, marks):
    """Where ours and float32 Adam are after each of these steps, from 0."""
    layer = torch.nn.ParameterList([torch.zeros(SIZE, dtype=torch.bfloat16, device=device)])
    ours, exact = FusedAdam(layer.parameters(), LR, **SEVEN_BYTES), torch.zeros(SIZE)
    theirs, found = torch.optim.Adam([exact], LR, fused=True), []
    for step, grad in enumerate(gradients, 1):
        layer[0].grad, exact.grad = grad.to(layer[0]), grad.bfloat16().float()
        ours.step(), theirs.step()
        if step in marks:
            found.append(torch.stack([ours.fp32_state_dict(layer)["0"].cpu(), exact]))
    return torch.stack(found)


def test_noise(device):
    scale, drift = 10 ** torch.empty(SIZE).uniform_(-5, -2), 0.3 * torch.randn(SIZE)
    ((ours, exact),) = positions(
        (scale * (drift + torch.randn(SIZE)) for _ in range(2000)), device, [2000]
    )
    assert (ours - exact).norm() / exact.norm() <= 0.10


def test_fade(device):
    loud, faded = torch.ones(SIZE), torch.tensor([1, 0.01]).repeat(SIZE // 2)
    before, after = positions([loud] * 100 + [faded] * 3900, device, [3800, 4000])
    ours, exact = (after - before).view(2, -1, 2).mean(1)
    assert all(0.8 <= ratio <= 1.25 for ratio in ours / exact)


@pytest.mark.parametrize("spread", [1e-3, 1e-6])
def test_spike(device, spread):
    gradients = torch.cat([spread * torch.randn(20, SIZE), torch.zeros(40, SIZE)])
    gradients[19, ::32] = 1000
    ours = positions(gradients, device, range(61))[:, 0]
    assert ours.diff(dim=0, prepend=torch.zeros(1, SIZE)).abs().max() <= 1.1 * LR


def test_lambs_rounded_states_do_not_bias_its_rounded_weights(device):
    options = {"lr": 1e-3, "max_coeff": 1.0, "min_coeff": 1.0}
    narrow = torch.full((400_000,), 1.5, dtype=torch.bfloat16, device=device)
    wide = narrow.float()
    ours = FusedLamb([narrow], **options, state_dtype=torch.int8, stochastic_rounding=True)
    exact = FusedLamb([wide], **options)
    for _ in range(100):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        ours.step(), exact.step()
    errors = narrow - wide
    assert errors.mean().abs() < 4 * errors.std() / len(errors) ** 0.5


@each_optimizer
def test_16_extra_bits_are_a_float32_master(device, make):
    narrow = torch.nn.Linear(40, 9, device=device).bfloat16()
    wide = [param.detach().float() for param in narrow.parameters()]
    ours, exact = make(narrow.parameters(), 0.01, extra_weight_bits=16), make(wide, 0.01)
    for seed in range(5):
        train(ours, [seed])
        for param, source in zip(wide, narrow.parameters(), strict=True):
            param.grad = source.grad.float()
        exact.step()
    assert_same_bits([*ours.fp32_state_dict(narrow).values()], wide)


@pytest.mark.parametrize("bits", [8, 16])
def test_weights_that_the_user_writes_win(back_end, bits):
    (param,) = ones(back_end, dtype=torch.bfloat16, size=1000)
    optimizer = train(FusedAdam([param], extra_weight_bits=bits), range(3))
    written = torch.tensor([0.0, -0.0, 3.0, -1e-20, 256.0] * 200).to(param)
    param.data.copy_(written)
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_same_bits(param.detach(), written)


@pytest.mark.parametrize("bits", [8, 16])
def test_float32_weights_go_in_and_come_out(device, bits):
    model = torch.nn.Linear(300, 500, device=device)
    model.weight.data[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    pretrained = model.state_dict()
    optimizer = FusedAdam(model.bfloat16().parameters(), state_dtype="int8", extra_weight_bits=bits)
    optimizer.set_master_weights(model, pretrained)
    rtol = 2**-15 if bits == 8 else 0
    torch.testing.assert_close(optimizer.fp32_state_dict(model), pretrained, rtol=rtol, atol=0)


def assorted(make, device, **options):
    """Large, tiny, empty and permuted tensors, and a group that opts out."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(70_001,), (130, 99), (), (0, 3), (16, 30, 5, 5), (200,), (50, 7)]
    params = [
        torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes
    ]
    params[4], params[5] = params[4].to(memory_format=torch.channels_last), params[5].float()
    plain = {"params": params[-1:], "state_dtype": None, "extra_weight_bits": 0}
    return make([{"params": params[:-1]}, plain], 0.01, **SEVEN_BYTES, max_grad_norm=1, **options)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_threads_and_instruction_sets_change_no_bit(make):
    runs = []
    for count, kernel in enumerate([each for each in EVERY_KERNEL if each in INSTRUCTION_SETS] * 2):
        with using(kernel) as device, threads(1 + count % 3):
            runs.append(snapshot(train(assorted(make, device), range(3))))
    assert_same_bits(runs[1:], runs[:-1])


@each_optimizer
def test_a_layout_changes_no_bit(device, make):
    permuted, plain = assorted(make, device), assorted(make, device)
    params_of(plain)[4].data = params_of(plain)[4].contiguous()
    runs = [
        train(optimizer, range(3), lambda o=optimizer: o.step(grad_norm=2.0))
        for optimizer in (permuted, plain)
    ]
    found = [*map(snapshot, runs)]
    if make is Muon:  # its last pass meets no codes, and numbers the weights as they lie
        torch.testing.assert_close(*(each[4].pop("p") for each in found), rtol=0.01, atol=1e-3)
        for each in found:
            del each[4]["extra_8_bits"]
    if make is Prodigy:  # nor does its first, and so the sums and all that follows differ a little
        weights = [[state["p"] for state in each] for each in found]
        return torch.testing.assert_close(*weights, rtol=0.01, atol=1e-3)
    assert_same_bits(*found)


@each_optimizer
def test_a_file_changes_no_bit(device, make, tmp_path):
    with assorted(make, device, swap_dir=tmp_path, buffer_bytes=1 << 16) as stored:
        stored.load_state_dict(train(stored, range(2)).state_dict())
        assert_same_bits(
            snapshot(train(stored, [2])), snapshot(train(assorted(make, device), range(3)))
        )


def test_the_worker_changes_no_bit():
    with assorted(AdamWorker, "cpu") as worker:
        train(worker, range(3), lambda: (worker.submit(), worker.wait()))
        assert_same_bits(snapshot(worker), snapshot(train(assorted(FusedAdam, "cpu"), range(3))))


def test_a_group_that_opts_out_keeps_float_state(device):
    optimizer = train(assorted(FusedAdam, device), [0])
    first, *_, last = (
        {name: x.dtype for name, x in state.items()} for state in snapshot(optimizer)
    )
    assert last.keys() == {"p", "step", "exp_avg", "exp_avg_sq"}
    assert first.keys() - {"p", "step"} == {
        "exp_avg_codes",
        "exp_avg_scales",
        "exp_avg_sq_codes",
        "exp_avg_sq_scales",
        "extra_8_bits",
    }


def test_grad_scaler_skips_an_overflow_whole(device):
    optimizer = assorted(FusedAdam, device)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0)
    for seed, factor in [(0, 4.0), (1, torch.inf)]:
        scaler.scale(torch.ones((), device=device))
        give_grads(params_of(optimizer), seed, factor)
        scaler.step(optimizer), scaler.update()
    assert_same_bits(snapshot(optimizer), snapshot(train(assorted(FusedAdam, device), [0])))
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.bfloat16, {"extra_weight_bits": 4}, "extra_weight_bits: expected 0, 8 or 16, got 4"),
        (torch.bfloat16, {"extra_weight_bits": True}, "expected 0, 8 or 16, got True"),
        (torch.bfloat16, {"extra_weight_bits": 8, "master_weights": True}, "0 with master_weights"),
        (torch.bfloat16, {"extra_weight_bits": 8, "stochastic_rounding": True}, "nothing to round"),
        (torch.float16, {"extra_weight_bits": 8}, "bfloat16 with extra_weight_bits"),
        (torch.float64, {"state_dtype": torch.int8}, "float64 if and only if"),
        (torch.float32, {"state_dtype": torch.uint8}, "or int8"),
    ],
)
def test_the_constructor_refuses(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        FusedAdam(ones("cpu", dtype=dtype), **options)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("exp_avg_scales", lambda x: x[:-1], r"contiguous uint8 of shape \[101\]"),
        ("exp_avg_scales", lambda x: x.float(), "contiguous uint8"),
        ("exp_avg_codes", lambda x: x.float(), "int8, got float32"),
        ("exp_avg_codes", lambda x: x.t().contiguous().t(), "a contiguous tensor"),
        ("extra_8_bits", lambda x: x[1:], "shape"),
    ],
)
def test_a_spoiled_array_is_refused_and_nothing_moves(back_end, name, spoil, message):
    optimizer = train(assorted(FusedAdam, back_end), [0])
    state = optimizer.state[params_of(optimizer)[1]]
    state[name] = spoil(state[name])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_scales_that_overlap_are_refused(device):
    (param,) = ones(device, size=1024)
    optimizer = train(FusedAdam([param], state_dtype=torch.int8), [0])
    shared = torch.zeros(9, dtype=torch.uint8, device=device)
    optimizer.state[param].update(exp_avg_scales=shared[:8], exp_avg_sq_scales=shared[1:])
    with pytest.raises(ValueError, match="memory of its own"):
        optimizer.step()
