"""Switching to us in the middle of a run, from files that bitsandbytes and torchao have written."""

import functools
import io

import pytest
import torch

from tests.support.training import SEVEN_BYTES, give_grads, through_a_file
from torchops_ds.optim import FusedAdamW, FusedLion

SHAPES = [(96, 64), (70,), (4, 1100)]  # they keep small states, and torchao odd ones, in floats


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES]


@functools.cache
@torch.compiler.set_stance("force_eager")
def their_run(library):
    """The file after five steps, the moments as the library decodes them, and the next update."""
    params = parameters()
    optimizer = pytest.importorskip(f"{library}.optim").AdamW8bit(params, 0.01, (0.8, 0.9))
    for seed in range(5):
        give_grads(params, seed)
        optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    moments = [[*decoded(optimizer.state[param])] for param in params]
    before = [param.detach().clone() for param in params]
    give_grads(params, 5)
    optimizer.step()
    return file.getvalue(), moments, before, [param.detach() for param in params]


def decoded(state):
    for number, name in (("1", "exp_avg"), ("2", "exp_avg_sq")):
        if f"qmap{number}" in state:
            from bitsandbytes.functional import dequantize_blockwise

            codes, scales, table = (state[key + number] for key in ("state", "absmax", "qmap"))
            yield dequantize_blockwise(codes, absmax=scales, code=table, blocksize=256)
        else:
            value = state.get(name, state.get(f"state{number}"))
            yield value.clone() if type(value) is torch.Tensor else value.dequantize()


each_library = pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])


@each_library
def test_the_moments_arrive_as_their_library_reads_them_and_the_run_goes_on(device, library):
    file, moments, before, after = their_run(library)
    optimizer = FusedAdamW(params := [torch.nn.Parameter(x.to(device, copy=True)) for x in before])
    optimizer.load_state_dict(torch.load(io.BytesIO(file)))
    for param, expected in zip(params, moments, strict=True):
        state = optimizer.state[param]
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"} and state["step"] == 5
        torch.testing.assert_close([state["exp_avg"].cpu(), state["exp_avg_sq"].cpu()], expected)
    give_grads(params, 5)
    optimizer.step()
    torch.testing.assert_close([param.cpu() for param in params], after, rtol=0, atol=1e-5)


@each_library
@pytest.mark.parametrize("store", [{}, {"cpu_offload": True}], ids=len)
def test_into_seven_bytes(library, store):
    file, _, before, after = their_run(library)
    model = torch.nn.ParameterList(x.bfloat16() for x in before)
    optimizer = FusedAdamW(model.parameters(), **SEVEN_BYTES, **store)
    optimizer.set_master_weights(model, {str(n): x for n, x in enumerate(before)})
    optimizer.load_state_dict(torch.load(io.BytesIO(file)))
    optimizer.load_state_dict(through_a_file(optimizer))  # none of their objects is left in it
    give_grads([*model], 5)
    optimizer.step()
    for ours, old, theirs in zip(
        optimizer.fp32_state_dict(model).values(), before, after, strict=True
    ):
        assert (ours - theirs).norm() < 0.04 * (theirs - old).norm()


@each_library
def test_what_does_not_fit_is_refused(library):
    saved = torch.load(io.BytesIO(their_run(library)[0]))
    with pytest.raises(ValueError, match=r"\[0\]: expected uint8 codes of shape \[4, 1100\]"):
        FusedAdamW(parameters()[::-1]).load_state_dict(saved)
    with pytest.raises(ValueError, match="expected the keys"):
        FusedLion(parameters()).load_state_dict(saved)


def test_the_blocks_of_2048_that_bitsandbytes_had_before_0_44():
    functional = pytest.importorskip("bitsandbytes.functional")
    saved, expected = torch.load(io.BytesIO(their_run("bitsandbytes")[0])), []
    for number, values in zip("12", their_run("bitsandbytes")[1][0], strict=True):
        codes, how = functional.quantize_blockwise(values, blocksize=2048)
        old = {f"state{number}": codes, f"absmax{number}": how.absmax, f"qmap{number}": how.code}
        saved["state"][0] = {"step": 5, **(saved["state"][0] if expected else {}), **old}
        expected.append(functional.dequantize_blockwise(codes, how))
    optimizer = FusedAdamW(params := parameters())
    optimizer.load_state_dict(saved)
    state = optimizer.state[params[0]]
    torch.testing.assert_close([state["exp_avg"], state["exp_avg_sq"]], expected)
