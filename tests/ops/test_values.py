"""The ops against the float64 reference, and against results known by hand."""

import dataclasses
import math

import pytest
import torch

from tests.support.kernels import OPTIMIZER_OPS
from tests.support.steps import (
    DTYPES,
    ENTRIES,
    FUSED,
    PLAIN,
    Tensors,
    arguments,
    assert_all,
    assert_same_bits,
    follow,
    take_step,
)
from torchops_ds._conformance import reference, suite
from torchops_ds._conformance.arguments import run
from torchops_ds._conformance.reference import Hyperparameters, exact

ADAM_AND_LION = [
    op for op, rule in ENTRIES.items() if "exp_avg" in rule.states and "lamb" not in op
]
LIONS = [op for op in ENTRIES if "lion" in op]
LAMBS = [op for op in ENTRIES if "lamb" in op]


LOOPS = [*FUSED, "grad_norm", "adam_rollback"]


@pytest.mark.parametrize("op", LOOPS)
def test_each_dtype_mix_option_size_and_layout(every_kernel, op):
    assert_conforms(every_kernel, op)


@pytest.mark.parametrize("op", [op for op in OPTIMIZER_OPS if op not in LOOPS])
def test_the_other_ways_into_the_same_loops(back_end, op):
    assert_conforms(back_end, op, leaving="2**20")


def assert_conforms(device, op, leaving=None):
    checks = suite.checks(op, device, suite.supported_dtypes(device))
    assert {check.topic for check in checks} >= {"dtypes", "options", "sizes", "layouts"}
    for check in checks:
        if check.topic != "opcheck" and not (leaving and leaving in check.name):
            check.run()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", ENTRIES)
def test_fifty_steps_stay_with_the_reference(every_kernel, op, dtype):
    h, tensors = Hyperparameters(), Tensors.random([333, 5], every_kernel, dtype)
    states = [(exact(p), [exact(p) * 0] * 3) for p in tensors.params]
    for step in range(1, 51):
        tensors.grads = [torch.randn(p.shape).to(p) for p in tensors.params]
        take_step(op, tensors, h, step)
        states = [
            follow(ENTRIES[op], p, exact(grad), old, step, h)[:2]
            for (p, old), grad in zip(states, tensors.grads, strict=True)
        ]
    tolerance = 50 * torch.finfo(dtype).eps
    for index, (weight, new) in enumerate(states):
        ours = [exact(each[index]) for each in (tensors.params, *tensors.states()[: len(new)])]
        torch.testing.assert_close(ours, [weight, *new], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", ENTRIES)
def test_each_of_twenty_16_bit_steps_is_the_rounded_reference(every_kernel, op, dtype):
    """Each starts from the stored values: two runs in 16 bits part ways at the first close tie."""
    h, tensors = Hyperparameters(eps=1e-2), Tensors.random([333], every_kernel, dtype)
    stored = [each[0] for each in (tensors.params, *tensors.states()[: len(ENTRIES[op].states)])]
    for step in range(1, 21):
        tensors.grads = [torch.randn(333).to(stored[0])]
        p, *states = map(exact, stored)
        result = follow(ENTRIES[op], p, exact(tensors.grads[0]), states, step, h)
        expected = [result.param, *result.states]
        take_step(op, tensors, h, step)
        eps = torch.finfo(dtype).eps
        # LAMB takes its direction from the rounded moments.
        slack = 4 * h.lr * eps if "lamb" in op else 2e-7
        torch.testing.assert_close([*map(exact, stored)], expected, rtol=0.501 * eps, atol=slack)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ADAM_AND_LION)
def test_body_and_tail_agree(every_kernel, op, dtype):
    sizes = [1, 7, 8, 9, 15, 16, 17, 31, 33, 65, 1025]
    tensors = Tensors.ones(sizes, every_kernel, dtype)
    take_step(op, tensors)
    params, exp_avgs = torch.cat(tensors.params), torch.cat(tensors.exp_avgs)
    assert_all(params, 0.9)
    assert_all(exp_avgs, 0.001 if op in LIONS else 0.1)
    assert len(params.cpu().unique()) == len(exp_avgs.cpu().unique()) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", ENTRIES)
def test_a_slice_at_an_odd_offset_leaves_its_neighbours(every_kernel, op, dtype):
    buffers = torch.full((4, 100), 7.0, dtype=dtype, device=every_kernel)
    slices = buffers[:, 3:70]
    slices[:2], slices[2:] = 1, 0
    tensors = Tensors(*([row] for row in slices), [torch.zeros((), device=every_kernel)])
    take_step(op, tensors, dataclasses.replace(PLAIN, bias_correction="lamb" not in op))
    assert_all(slices[0], 0.9)
    assert (buffers[:, :3] == 7).all() and (buffers[:, 70:] == 7).all()


@pytest.mark.parametrize("sizes", [[4, 0], [0], []], ids=str)
@pytest.mark.parametrize("op", ENTRIES)
def test_empty_tensors_and_lists(back_end, op, sizes):
    tensors = Tensors.ones(sizes, back_end)
    take_step(op, tensors, dataclasses.replace(PLAIN, bias_correction="lamb" not in op))
    for param in tensors.params:
        assert_all(param, 0.9)
    assert [step.item() for step in tensors.steps] == [op in FUSED] * len(sizes)


@pytest.mark.parametrize("op", LIONS)
def test_lion_decays_the_weight_from_before_the_step(back_end, op):
    tensors = Tensors.ones([40], back_end)
    tensors.grads[0].fill_(-0.1)
    take_step(op, tensors, dataclasses.replace(PLAIN, weight_decay=0.5, beta2=0.99))
    assert_all(tensors.params[0], 1.05)
    assert_all(tensors.exp_avgs[0], -0.001)


@pytest.mark.parametrize("op", ENTRIES)
def test_a_zero_gradient_moves_nothing(every_kernel, op):
    tensors = Tensors.ones([40], every_kernel)
    tensors.grads[0].zero_()
    take_step(op, tensors)
    assert (tensors.params[0] == 1).all()


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("op", FUSED)
def test_any_bfloat16_nan_reaches_its_weight(every_kernel, op, stochastic):
    tensors = Tensors.ones([254 + 64], every_kernel, torch.bfloat16)
    patterns = torch.cat([torch.arange(0x7F81, 0x8000), torch.arange(-127, 0)])
    tensors.grads[0][:254] = patterns.to(torch.int16).view(torch.bfloat16).to(every_kernel)
    take_step(op, tensors, rounding_keys=[1] if stochastic else None)
    assert tensors.params[0][:254].isnan().all()
    assert tensors.exp_avgs[0][:254].isnan().all() == bool(ENTRIES[op].states)
    assert not tensors.exp_avgs[0][254:].isnan().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrowing_equals_torch_on_ties_subnormals_and_extremes(every_kernel, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    every_value = every_value[every_value.isfinite()].sort().values
    ties = (every_value[:-1].double() / 2 + every_value[1:].double() / 2).float()
    beside = [ties.nextafter(torch.tensor(toward)) for toward in (-math.inf, math.inf)]
    values = torch.cat([every_value, ties, *beside, torch.tensor([3.4e38, -3.4e38, 65520.0])])
    tensors = Tensors.fresh([values.to(every_kernel)], [torch.zeros_like(values).to(every_kernel)])
    copy = torch.empty_like(tensors.params[0], dtype=dtype)
    take_step("lamb", tensors, dataclasses.replace(PLAIN, lr=0), p_copy=copy)
    assert_same_bits(copy, values.to(dtype))


@pytest.mark.parametrize("op", LAMBS)
def test_lamb_gives_each_tensor_its_own_norm(back_end, op):
    tensors = Tensors.ones([4, 4], back_end)
    tensors.params[1].fill_(4)
    take_step(op, tensors, dataclasses.replace(PLAIN, bias_correction=False))
    torch.testing.assert_close(torch.cat(tensors.params).cpu(), torch.tensor([0.9] * 4 + [3.6] * 4))


def test_lamb_in_two_halves_equals_the_whole(back_end):
    whole = Tensors.random([70_000, 0, 5], back_end, torch.float64)
    halves, ops = whole.clone(), torch.ops.deepspeed
    ratios = ops.fused_lamb_(**arguments("fused_lamb_", whole))
    given = arguments("lamb, measure", halves)
    assert_same_bits(
        run("lamb, finish", {**given, "squared_norms": run("lamb, measure", given)}), ratios
    )
    assert_same_bits(halves.all(), whole.all())


@pytest.mark.parametrize("op", ["multi_tensor_adam", "multi_tensor_lion"])
def test_chunk_size_changes_nothing(device, op):
    tensors = Tensors.random([5000], device)
    others = tensors.clone()
    take_step(op, tensors, chunk_size=7)
    take_step(op, others)
    assert_same_bits(tensors.all(), others.all())


def test_the_norm_of_many_equal_gradients_loses_no_precision(every_kernel):
    grads = [torch.full((3_000_000,), 0.1, device=every_kernel)]
    assert torch.ops.deepspeed.grad_norm(grads).item() == pytest.approx(reference.norm(grads), 2e-6)


@pytest.mark.parametrize("op", ENTRIES)
def test_written_tensors_get_new_versions(back_end, op):
    tensors = Tensors.ones([4], back_end)
    take_step(op, tensors)
    count = len(ENTRIES[op].states)
    bumped = [tensor._version > 0 for tensor in tensors.all()]
    assert bumped == [True, False, count > 0, count > 1, op in FUSED, count > 2]


@pytest.mark.parametrize("op", ENTRIES)
def test_a_step_between_forward_and_backward_is_noticed(back_end, op):
    tensors = Tensors.ones([4], back_end)
    loss = tensors.params[0].requires_grad_().square().sum()
    take_step(op, tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", ENTRIES)
def test_a_negated_view_is_read_with_its_sign(back_end, op):
    tensors = Tensors.ones([4], back_end)
    tensors.grads[0] = torch._neg_view(-tensors.grads[0])
    take_step(op, tensors)
    assert (tensors.params[0] < 1).all()


@pytest.mark.parametrize("op", FUSED)
def test_a_call_keeps_no_reference_even_if_it_fails(device, op):
    tensors = Tensors.ones([4, 4], device, torch.bfloat16)
    masters = [param.float() for param in tensors.params]
    take_step(op, tensors, master_params=masters)
    with pytest.raises(ValueError):
        take_step(op, tensors, master_params=masters[:1])
    assert {tensor._use_count() for tensor in [*tensors.all(), *masters]} == {1}
