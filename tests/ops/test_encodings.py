"""The kernels' codes and extra bits against the format, over the whole range of floats."""

import math

import pytest
import torch

from tests.support.steps import assert_same_bits
from torchops_ds._conformance import formats, suite
from torchops_ds._rules import TWINS
from torchops_ds.optim import FusedAdagrad, FusedAdam, FusedSGD
from torchops_ds.portable import rounding

from .test_values import assert_conforms


@pytest.mark.parametrize("op", TWINS.values())
def test_each_twin_matches_the_reference(every_kernel, op):
    assert_conforms(every_kernel, op)


@pytest.mark.parametrize("op", ["fused_adam_", "fused_lamb_"])
def test_opcheck(device, op):
    *_, check = suite.checks(TWINS[op], device, suite.supported_dtypes(device))
    assert check.topic == "opcheck"
    check.run()


def of_every_size(octaves):
    """Blocks at every scale, each spread over more than a code's range, and special values."""
    centres = torch.linspace(-octaves - 20, octaves, 300).repeat_interleave(128)[:-37]
    values = torch.randn(len(centres)) * torch.exp2(centres - 24 * torch.rand(len(centres)))
    for start, special in enumerate([0.0, math.inf, -math.inf, math.nan]):
        values[start::1009] = special
    values[128:256], values[256:384] = 0, math.nan
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["momentum_buffer", "sum"])
def test_codes_and_scales_are_the_formats(every_kernel, name, dtype):
    """A first step leaves the gradient, or its square, as the state."""
    grad = of_every_size(64 if name == "sum" else 128).to(dtype) + 0  # the sign of 0 is free
    param = torch.zeros_like(grad, device=every_kernel)
    param.grad = grad.to(every_kernel)
    options = {"state_dtype": torch.int8, "extra_weight_bits": 8}
    optimizer = (
        FusedAdagrad([param], **options)
        if name == "sum"
        else FusedSGD([param], momentum=0.5, **options)
    )
    optimizer.step()
    codes, scales = (optimizer.state[param][name + end].cpu() for end in ("_codes", "_scales"))
    chance = (rounding.draw(grad, 0, torch.tensor(1)) % 2**20).double() / 2**20
    coarse = formats.rounded(grad.float() ** 2 if name == "sum" else grad, 3, chance)
    assert_same_bits((codes, scales), formats.encode(coarse, codes.dtype))
    assert len(codes.unique()) == 256 and len(scales.unique()) > 150


@pytest.mark.parametrize("scale", [0, 1, 100, 239])
def test_every_code_is_decoded_as_the_format_says(every_kernel, scale):
    param = torch.zeros(256, device=every_kernel)
    param.grad = torch.zeros_like(param)
    optimizer = FusedSGD([param], lr=1, momentum=1, state_dtype=torch.int8)
    optimizer.step()
    state, codes = optimizer.state[param], torch.arange(-128, 128).to(torch.int8)
    state["momentum_buffer_codes"].copy_(codes)
    state["momentum_buffer_scales"].fill_(scale)
    optimizer.step()
    assert_same_bits(-param.cpu().double(), formats.decode(codes, torch.tensor([scale] * 2)))


@pytest.mark.parametrize("bits", [8, 16])
def test_extra_bits_are_the_formats(every_kernel, bits):
    grad = of_every_size(120).bfloat16()
    param = torch.zeros_like(grad, device=every_kernel)
    param.grad = grad.to(every_kernel)
    optimizer = FusedSGD([param], lr=1 / 3, extra_weight_bits=bits)
    optimizer.step()
    chance = (rounding.draw(grad, 0, torch.tensor(1)) % 256).double() / 256
    expected = formats.rounded(0 - grad.float() * (1 / 3), 7 + bits, chance)
    extra = optimizer.state[param][f"extra_{bits}_bits"].cpu()
    assert_same_bits(formats.join(param.cpu(), extra), expected)
    assert_same_bits(param.cpu().double(), formats.rounded(expected, 7, 0.5))


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_bad_gradient_spoils_its_own_element_only(every_kernel, bad):
    results = []
    for value in (0.0, bad):
        param = torch.ones(300, dtype=torch.bfloat16, device=every_kernel)
        optimizer = FusedAdam([param], state_dtype=torch.int8, extra_weight_bits=8)
        for step in range(5):
            param.grad = torch.linspace(1, 2, 300).to(param)
            param.grad[7] = value if step == 2 else 1
            optimizer.step()
        results.append(param.cpu())
    others = torch.arange(300) != 7
    assert_same_bits(results[1][others], results[0][others])
    assert results[1][7].isnan()
