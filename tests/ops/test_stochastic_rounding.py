import dataclasses

import pytest
import torch

from tests.support.steps import FUSED, PLAIN, Tensors, assert_same_bits, take_step

COUNT = 1 << 18
SPACING = 2**-8  # of bfloat16, just below 1


def rounded_down(device, fraction, key=0, step=0, size=COUNT):
    """Which weights of 1 reach the next lower value when Lion moves them part of the way."""
    tensors = Tensors.ones([size], device, torch.bfloat16)
    tensors.steps[0].fill_(step)
    h = dataclasses.replace(PLAIN, lr=fraction * SPACING)
    take_step("fused_lion_", tensors, h, rounding_keys=[key])
    moved = (1 - tensors.params[0].cpu().double()) / SPACING
    assert ((moved == 0) | (moved == 1)).all()
    return moved


def assert_uncorrelated(a, b):
    assert abs(torch.corrcoef(torch.stack([a, b]))[0, 1]) < 5 / len(a) ** 0.5


@pytest.mark.parametrize("fraction", [1 / 256, 0.25, 0.5, 0.875])
def test_weights_are_unbiased(every_kernel, fraction):
    deviation = (fraction * (1 - fraction) / COUNT) ** 0.5
    assert abs(rounded_down(every_kernel, fraction).mean() - fraction) < 5 * deviation


@pytest.mark.parametrize("op", ["fused_adam_", "fused_lamb_"])
def test_moments_are_unbiased_and_independent(back_end, op):
    tensors = Tensors.ones([COUNT], back_end, torch.bfloat16)
    tensors.grads[0].fill_(-1)
    take_step(op, tensors, rounding_keys=[3 << 32])
    stored = [tensor.cpu().double() for tensor in (*tensors.exp_avgs, *tensors.exp_avg_sqs)]
    for values, mean in zip(stored, (-0.1, 0.001), strict=True):
        assert abs(values.mean() - mean) < 5 * values.std() / COUNT**0.5
        if op == "fused_adam_":  # LAMB takes its direction from the rounded moments
            assert_uncorrelated(values, tensors.params[0].cpu().double())
    assert_uncorrelated(*stored)


def test_one_element_is_unbiased_over_steps(device):
    moved = torch.stack([rounded_down(device, 0.25, step=step, size=4) for step in range(1500)])
    assert (moved.mean(0) - 0.25).abs().max() < 5 * (0.25 * 0.75 / 1500) ** 0.5


def test_elements_tensors_and_steps_are_uncorrelated(back_end):
    first = rounded_down(back_end, 0.5)
    for lag in (1, 2, 16, 32_768):
        assert_uncorrelated(first[lag:], first[:-lag])
    assert_uncorrelated(first, rounded_down(back_end, 0.5, key=1 << 32))
    assert_uncorrelated(first, rounded_down(back_end, 0.5, step=1))


def test_a_piece_draws_what_the_whole_would(every_kernel):
    whole = rounded_down(every_kernel, 0.5, key=7 << 32, size=3000)
    assert_same_bits(rounded_down(every_kernel, 0.5, (7 << 32) + 1001, size=1999), whole[1001:])


def test_the_random_bits_are_frozen(every_kernel):
    """Replicas and resumed runs rely on them. A release that changes them says so."""
    moved = rounded_down(every_kernel, 0.5, key=(12345 << 32) + 6, step=41, size=48)
    assert (
        "".join(str(int(bit)) for bit in moved)
        == "001101011100100000011101010000000000011000000001"
    )


@pytest.mark.parametrize("op", FUSED)
def test_exact_values_stay(every_kernel, op):
    tensors = Tensors.random([1000], every_kernel, torch.bfloat16)
    before = tensors.params[0].clone()
    take_step(op, tensors, dataclasses.replace(PLAIN, lr=0), rounding_keys=[0])
    assert_same_bits(tensors.params[0], before)
