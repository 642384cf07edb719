"""The portable kernels under torch.compile, here with Inductor's back end for the CPU."""

from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.launches import launches_of
from tests.support.kernels import using
from tests.support.training import SEVEN_BYTES
from torchops_ds._conformance import suite
from torchops_ds.cli import main
from torchops_ds.optim import FusedAdamW, FusedSGD
from torchops_ds.portable import fusion

pytestmark = pytest.mark.filterwarnings("error:torchops_ds goes on")

SHAPES = [(300, 128), (77,), (33, 1001), (512,), (130,), (1,), (), (0, 3)]


@pytest.fixture(autouse=True)
def always_fused(monkeypatch):
    monkeypatch.setenv(fusion.SWITCH, "1")
    monkeypatch.setattr(fusion, "_failures", set())


def trained(kernel, shapes=SHAPES, seed=0):
    """The optimizer, and all bytes of its weights and state after three steps."""
    torch.manual_seed(0)
    params = [torch.randn(shape).bfloat16() for shape in shapes]
    optimizer = FusedAdamW(params, lr=0.01, rounding_seed=seed, **SEVEN_BYTES)
    with using(kernel):
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape).bfloat16()
            optimizer.param_groups[0]["lr"] *= 0.9 + seed / 100
            optimizer.step()
    arrays = [each for param in params for each in (param, *optimizer.state[param].values())]
    return optimizer, torch.cat([each.reshape(-1).view(torch.uint8) for each in arrays])


def share_that_differs(first, second):
    return (first[1] != second[1]).float().mean().item()


def test_two_graphs_serve_all_sizes_rates_and_seeds_with_the_native_random_bits(monkeypatch):
    monkeypatch.setattr(fusion, "_FUSED_PIECE", 1 << 13)
    fusion._compiled.cache_clear()
    before = counters["stats"]["unique_graphs"]
    for seed, shapes in enumerate([SHAPES, [(5, 7, 9), (128,), (20_003,), (3,)]]):
        fused = trained("portable", shapes, seed)
        assert share_that_differs(fused, trained("cpu", shapes, seed)) < 0.002
        assert share_that_differs(fused, trained("cpu", shapes, seed + 2)) > 0.1
    assert counters["stats"]["unique_graphs"] - before == 2

    def launches(tensors):
        optimizer = trained("portable", [(8, 128)] * tensors)[0]
        with using("portable"):
            return launches_of(optimizer.step)

    assert launches(30) - launches(10) == 20


@pytest.mark.parametrize("way", ["compiled", "inside backward", "inference mode", "one buffer"])
def test_wherever_the_op_is_called(way):
    def weights(kernel):
        torch.manual_seed(0)
        flat = torch.randn(1025)
        param = torch.nn.Parameter(flat[1:513] if way == "one buffer" else flat[:512].clone())
        optimizer = FusedSGD([param], lr=0.1, momentum=0.5)
        with using(kernel), mock.patch.object(fusion, "_compiled", wraps=fusion._compiled) as seen:
            for _ in range(2):
                if way == "inside backward":
                    with optimizer.step_in_backward():
                        param.square().sum().backward()
                    continue
                param.grad = flat[513:]
                is_compiled = way == "compiled" and kernel == "portable"
                with torch.inference_mode(way == "inference mode"):
                    (torch.compile(optimizer.step) if is_compiled else optimizer.step)()
        assert seen.called == (kernel == "portable")
        return param, flat

    torch.testing.assert_close(weights("portable"), weights("cpu"))


def test_a_failed_compilation_leaves_the_eager_result_and_names_the_switch(monkeypatch):
    fusion._compiled.cache_clear()
    with (
        mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=OSError("no compiler")),
        pytest.warns(RuntimeWarning, match="(?s)no compiler.*set TORCHOPS_DS_FUSE=0") as caught,
    ):
        fallen_back = trained("portable")
    monkeypatch.setenv(fusion.SWITCH, "0")
    assert len(caught) == 1 and share_that_differs(fallen_back, trained("portable")) == 0


@pytest.mark.parametrize(("switch", "elements"), [("0", 1 << 16), ("", 1 << 15)])
def test_what_stays_eager_on_a_gpu(monkeypatch, switch, elements):
    monkeypatch.setattr(fusion, "GPUS", ("cpu",))
    monkeypatch.setenv(fusion.SWITCH, switch)
    with mock.patch.object(fusion, "Fused", wraps=fusion.Eager) as fused:
        trained("portable", [(elements,)])
        assert not fused.called
        monkeypatch.delenv(fusion.SWITCH)
        trained("portable", [(1 << 16,)])
        assert fused.called


def test_a_wrong_switch_is_refused(monkeypatch):
    monkeypatch.setenv(fusion.SWITCH, "off")
    with pytest.raises(ValueError, match="TORCHOPS_DS_FUSE: expected 0, 1 or nothing, got 'off'"):
        trained("portable")


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in suite.OPS if not op.startswith("swap")])
def test_they_pass_check(op):
    with using("portable"):
        assert main(["check", "--device", "cpu", "--op", op]) == 0
