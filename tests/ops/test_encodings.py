"""The kernels' codes and extra bits against the format, over the whole range of floats."""

import math

import pytest
import torch

from tests.support.steps import Tensors, arguments, assert_all, assert_same_bits
from tests.support.training import OPTIMIZERS
from torchops_ds import _library
from torchops_ds._codecs import random_bits
from torchops_ds._conformance import formats, optimizer_checks, suite
from torchops_ds._conformance.arguments import FORMS, call_of
from torchops_ds.optim import FusedAdagrad, FusedAdam, FusedMuon, FusedSGD


def checks_of(form, device):
    return list(optimizer_checks.checks_of(form, device, suite.supported_dtypes(device)))


@pytest.mark.parametrize("form", FORMS)
def test_fused_step_matches_the_reference_with_each_rule(every_kernel, form):
    """A rule's own op has the same loops for floats, and tests/ops/test_values.py runs those."""
    has_own_op = FORMS[form].rule.op and FORMS[form].action == "step"
    checks = [
        check
        for check in checks_of(form, every_kernel)
        if check.topic != "opcheck" and "2**20" not in check.name
        if not has_own_op or check.topic in ("options", "errors") or "encoded" in check.name
    ]
    assert {check.topic for check in checks} == {"dtypes", "options", "sizes", "layouts", "errors"}
    for check in checks:
        check.run()


@pytest.mark.parametrize("op", ["encode_state_", "decode_state_"])
def test_the_conversions_match_the_format(every_kernel, op):
    for check in suite.checks(op, every_kernel, suite.supported_dtypes(every_kernel)):
        if check.topic != "opcheck":
            check.run()


@pytest.mark.parametrize("op", ["adam", "lamb, whole", "encode_state_", "decode_state_"])
def test_opcheck(device, op):
    dtypes = suite.supported_dtypes(device)
    checks = checks_of(op, device) if op in FORMS else suite.checks(op, device, dtypes)
    assert [check.run() for check in checks if check.topic == "opcheck"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": "adamw"}, "rule: expected 'adafactor', .* or 'sgd', got 'adamw'"),
        ({"rule": "adam_rollback"}, "rule: expected"),
        ({"state": []}, "state: expected length 2"),
        ({"hyperparameters": []}, "hyperparameters: expected length 5"),
        ({"options": [1.0]}, "options: expected length 2"),
        ({"codecs": ["floats"]}, "codecs: expected length 2"),
        ({"codecs": ["floats", "codes"]}, r"codecs\[1\]: expected 'floats' or 'unsigned_codes'"),
        ({"codecs": ["codes", "floats"]}, "state: expected length 3"),
        ({"weight_codec": "codes"}, "weight_codec: expected 'floats', 'master', "),
        ({"rounding_keys": torch.zeros(1)}, "rounding_keys: expected 1 contiguous values in int64"),
        ({"squared_norms": torch.ones(1, 2)}, "squared_norms: expected None"),
        ({"norms_only": True}, "norms_only: expected False"),
    ],
)
def test_fused_step_refuses_arguments_that_do_not_fit_its_rule(back_end, change, message):
    tensors = Tensors.ones([3], back_end)
    overload, keywords = call_of("adam", arguments("adam", tensors))
    with pytest.raises(ValueError, match=f"fused_step_: {message}"):
        overload(**{**keywords, **change})
    assert_all(tensors.params[0], 1)


def test_at_most_six_ops_are_private():
    assert len([name for name in _library.op_names if name.startswith("_")]) <= 6


def of_every_size(octaves, spread=24):
    """Blocks at every scale, each spread over so many octaves, and special values."""
    centres = torch.linspace(-octaves - 20, octaves, 300).repeat_interleave(128)[:-37]
    values = torch.randn(len(centres)) * torch.exp2(centres - spread * torch.rand(len(centres)))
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
    options = {"state_dtype": torch.int8, "extra_weight_bits": 8, "rounding_seed": 0}
    optimizer = (
        FusedAdagrad([param], **options)
        if name == "sum"
        else FusedSGD([param], momentum=0.5, **options)
    )
    optimizer.step()
    codes, scales = (optimizer.state[param][name + end].cpu() for end in ("_codes", "_scales"))
    bits = random_bits.draw(grad, 0, torch.tensor(1))
    chance = (bits % 2**20).double() / 2**20
    coarse = formats.rounded(grad.float() ** 2 if name == "sum" else grad, 3, chance)
    expected = formats.encode(coarse, codes.dtype, random_bits.remixed_dither(bits))
    assert_same_bits((codes, scales), expected)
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


@pytest.mark.parametrize("extra_weight_bits", [0, 8])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_aligned_whole_blocks_give_the_bits_of_any_other_tensor(device, kind, extra_weight_bits):
    """On a GPU they have kernels of their own."""
    grads, results = [of_every_size(40)[: 149 * 256].bfloat16().to(device) for _ in range(3)], []
    for offset in (0, 1):
        param = torch.ones(offset + len(grads[0]), dtype=torch.bfloat16, device=device)[offset:]
        options = {"state_dtype": torch.int8, "extra_weight_bits": extra_weight_bits}
        optimizer = kind([param], rounding_seed=0, **options)
        for param.grad in grads:
            optimizer.step()
        results.append([param.nan_to_num(), *optimizer.state[param].values()])
    assert_same_bits(*results)


def muons_first_pass(grad, codes, scales, momentum):
    """Returns the new momentum, as it is before it is stored."""
    direction, step = torch.empty_like(grad, dtype=torch.float32), grad.new_zeros(()).float()
    scalars = [*map(torch.tensor, (0.1, momentum, 0.0))]
    torch.ops.deepspeed.fused_step_(
        *("muon_direction", [direction], [grad], [codes, scales], [step], scalars),
        options=[0.0],  # not Nesterov's
        codecs=["fine_codes"],
        rounding_keys=torch.tensor([0]),
    )
    return direction


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fine_codes_and_scales_are_the_formats(every_kernel, dtype):
    grad = torch.cat([of_every_size(128, spread) for spread in (4, 40)]).to(dtype) + 0
    codes = torch.zeros_like(grad, dtype=torch.int8, device=every_kernel)
    scales = codes.new_zeros(600, dtype=torch.uint8)
    muons_first_pass(grad.to(every_kernel), codes, scales, momentum=0.0)
    bits = random_bits.draw(grad, 0, torch.tensor(1))
    narrow = formats.rounded(grad, 7, (bits % 2**16).double() / 2**16)
    expected = formats.fine_scales(narrow)
    assert_same_bits(scales.cpu(), expected)
    chance = (bits // 2**16).double() / 2**16
    assert_same_bits(codes.cpu(), formats.encode_fine(narrow, expected, chance))
    assert len(codes.unique()) == 256 and len(scales.unique()) > 150 and scales.min() == 0


@pytest.mark.parametrize("scale", [0, 1, 4, 100, 251])
def test_every_fine_code_is_decoded_as_the_format_says_and_kept(every_kernel, scale):
    first = torch.arange(-128, 128).to(torch.int8)
    codes, scales = (
        first.to(every_kernel, copy=True),
        torch.tensor([scale] * 2).to(every_kernel).byte(),
    )
    found = muons_first_pass(-torch.zeros(256, device=every_kernel), codes, scales, momentum=1.0)
    assert_same_bits(found.cpu().double(), formats.decode_fine(first, torch.tensor([scale] * 2)))
    assert_same_bits(codes.cpu(), first)
    assert scales.tolist() == [scale] * 2


def test_a_fine_momentum_fades_as_a_float_does_beside_a_large_one(device):
    """Rounding to nearest would hold the small ones still, and Muon would magnify them."""
    param = torch.zeros(2048, 128, device=device)
    optimizer = FusedMuon([param], momentum=0.95, ns_steps=0, state_dtype=torch.int8)
    param.grad = torch.ones_like(param)
    for _ in range(30):
        optimizer.step()
        param.grad[:, 1:] = 0
    state = optimizer.state[param]
    found = formats.decode_fine(
        *(state[f"momentum_buffer_{x}"].cpu() for x in ("fine_codes", "scales"))
    )
    assert found[:, 1:].mean().item() == pytest.approx(0.05 * 0.95**29, rel=0.01)
    assert found[:, 0].mean().item() == pytest.approx(1 - 0.95**30, rel=0.01)


@pytest.mark.parametrize("bits", [8, 16])
def test_extra_bits_are_the_formats(every_kernel, bits):
    grad = of_every_size(120).bfloat16()
    param = torch.zeros_like(grad, device=every_kernel)
    param.grad = grad.to(every_kernel)
    optimizer = FusedSGD([param], lr=1 / 3, extra_weight_bits=bits, rounding_seed=0)
    optimizer.step()
    chance = (random_bits.draw(grad, 0, torch.tensor(1)) % 256).double() / 256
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
