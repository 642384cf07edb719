"""FusedAdafactor against torch's class and transformers'."""

import copy

import pytest
import torch

from tests.support.kernels import INSTRUCTION_SETS, threads, using
from tests.support.process import run_python
from tests.support.steps import assert_same_bits
from tests.support.training import give_grads, params_of, snapshot, through_a_file, train
from torchops_ds.optim import FusedAdafactor, FusedAdam

SHAPES = [(150, 37), (70,), (2, 3, 5, 4), (), (1, 1)]
BARE = {"scale_parameter": False, "relative_step": False}


def parameters(dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(dtype).to(device)) for value in values]


def transformers_adafactor(params, **options):
    from transformers.optimization import Adafactor

    return Adafactor(params, **options)


def assert_same_weights(ours, theirs, tolerance=3e-6):
    actual = [param.detach().cpu().double() for param in params_of(ours)]
    expected = [param.detach().double() for param in params_of(theirs)]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("scale", [1, 1e-4, 1e-8])  # the small ones meet each use of eps[0]
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.7, "weight_decay": 0.1, "d": 1.1, "beta2_decay": -0.5, "eps": (1e-3, 2.0)}],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_is_torchs(back_end, dtype, options, scale):
    ours = FusedAdafactor(parameters(dtype, back_end), **options)
    exact = {"eps": (torch.finfo(dtype).eps, 1e-3), **options}
    theirs = torch.optim.Adafactor(parameters(torch.float64), **exact)
    for seed in range(5):
        for optimizer in (ours, theirs):
            give_grads(params_of(optimizer), seed, scale)
            optimizer.step()
    assert_same_weights(ours, theirs, 30 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("beta1", [None, 0.0, 0.9])
def test_it_is_transformers(back_end, beta1):
    options = {"lr": 0.05, "weight_decay": 0.1, "beta1": beta1, **BARE}
    ours = FusedAdafactor(parameters(device=back_end), **options)
    theirs = transformers_adafactor(parameters(torch.float64), **options)
    for seed in range(5):
        for optimizer in (ours, theirs):
            give_grads(params_of(optimizer), seed, 1e-9 if seed == 3 else 1)
            params_of(optimizer)[0].grad[7] = 0  # as for a token that never comes
            optimizer.step()
    assert_same_weights(ours, theirs)


def test_small_gradients_move_a_bfloat16_model_as_they_move_a_float32_one():
    """Torch takes bfloat16's epsilon there, 0.008, and all but stops."""
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        param = torch.ones(64, 64, dtype=dtype)
        param.grad = torch.full_like(param, 2**-10)
        FusedAdafactor([param]).step()
        moved.append(1 - param.double().mean().item())
    assert moved == pytest.approx([0.01, 0.01], rel=0.02)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch.optim.Adafactor, {"lr": 0.3, "weight_decay": 0.1}),
        (transformers_adafactor, {"lr": 0.05, "beta1": 0.9, "weight_decay": 0.1, **BARE}),
        (transformers_adafactor, {"lr": 0.05, "clip_threshold": 0.5, "relative_step": False}),
        (transformers_adafactor, {}),
    ],
)
def test_their_checkpoints_go_on(make, options):
    theirs = train(make(parameters(), **options), range(3))
    ours = FusedAdafactor(copy.deepcopy(params_of(theirs)), beta1=0.5, relative_step=False)
    ours.load_state_dict(through_a_file(theirs))
    assert_same_weights(train(ours, range(3, 6)), train(theirs, range(3, 6)))


def test_our_checkpoint_goes_on_in_torch():
    ours = train(FusedAdafactor(parameters(), lr=0.3, weight_decay=0.1), range(3))
    theirs = torch.optim.Adafactor(copy.deepcopy(params_of(ours)))
    theirs.load_state_dict(through_a_file(ours))
    assert_same_weights(train(ours, range(3, 6)), train(theirs, range(3, 6)))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (transformers_adafactor, {"warmup_init": True}, "expected warmup_init=False"),
        (transformers_adafactor, {"weight_decay": 0.1}, "expected no weight_decay beside"),
        (FusedAdam, {}, "expected a group of an Adafactor's"),
    ],
)
def test_a_checkpoint_that_would_train_otherwise_is_refused(make, options, message):
    saved = through_a_file(train(make(parameters(), **options), [0]))
    with pytest.raises(ValueError, match=message):
        FusedAdafactor(parameters()).load_state_dict(saved)


@pytest.mark.parametrize(
    "options", [{"beta2_decay": 0.1}, {"d": 0}, {"eps": 1e-3}, {"eps": (-1, 0)}, {"beta1": 1}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"FusedAdafactor: {next(iter(options))}"):
        FusedAdafactor(parameters(), **options)


def test_the_statistics_stay_float32_and_state_dtype_is_the_momentums(device):
    params = parameters(torch.bfloat16, device)
    optimizer = train(FusedAdafactor(params, beta1=0.9, state_dtype=torch.int8), [0])
    found = [{k: (v.dtype, *v.shape) for k, v in optimizer.state[p].items()} for p in params[:2]]
    assert found[0]["row_var"] == (torch.float32, 150, 1)
    assert found[0]["col_var"] == (torch.float32, 1, 37)
    assert found[1]["variance"] == (torch.float32, 70)
    assert found[0]["exp_avg_codes"] == (torch.int8, 150, 37)


def test_every_instruction_set_thread_count_and_layout_gives_the_same_bits():
    def run(kernel, count, transposed=False):
        params = parameters(torch.bfloat16, shapes=[(700, 301), (3, 2500), (99,)])
        if transposed:
            params = [torch.nn.Parameter(param.detach().t().contiguous().t()) for param in params]
        with using(kernel), threads(count):
            return snapshot(train(FusedAdafactor(params, beta1=0.9, rounding_seed=0), range(3)))

    expected = run(INSTRUCTION_SETS[-1], 1)
    for kernel in INSTRUCTION_SETS:
        assert_same_bits(run(kernel, 3), expected)
    assert_same_bits(run(INSTRUCTION_SETS[0], 2, transposed=True), expected)


@pytest.mark.parametrize(
    "options", [{"scale_parameter": False}, {"relative_step": False}, {"beta1": 0.9}], ids=str
)
def test_torchs_class_fails_on_a_run_that_it_would_continue_with_other_steps(options):
    param = torch.ones(3, 4)
    param.grad = torch.ones_like(param)
    ours, theirs = FusedAdafactor([param], **options), torch.optim.Adafactor([param])
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match="unpack"):
        theirs.step()
    ours.load_state_dict(ours.state_dict())
    assert ours.param_groups[0]["eps"] == (None, 1e-3)


@pytest.mark.parametrize(
    "shape", [(40_000_000,), (2000, 2000, 3, 3), (8, 5_000_000), (4000, 3000, 3)]
)
def test_a_step_takes_no_memory_of_the_parameters_size(shape):
    """The kernel's own memory is none of torch's, so this asks the system."""
    program = f"""
import resource, torch
from torchops_ds.optim import FusedAdafactor

param = torch.ones({shape}, dtype=torch.bfloat16)
param.grad = torch.ones_like(param)
optimizer = FusedAdafactor([param], max_grad_norm=1.0, rounding_seed=0)
optimizer.step(grad_norm=float("inf"))  # makes the state, and is skipped
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
optimizer.step()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / param.numel())
"""
    assert float(run_python("-c", program).stdout) < 0.25
