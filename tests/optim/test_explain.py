"""`explain()` beside what a step really does. tests/devices compares it with measured peaks."""

import pytest
import torch

from tests.support.training import (
    MODES,
    SEVEN_BYTES,
    ElementwiseAdam,
    each_mode,
    each_optimizer,
    give_grads,
)
from torchops_ds.optim import AdamW8bit, FusedAdafactor, FusedAdamW, FusedSGD
from torchops_ds.zenflow import AdamWorker


def weights(dtype=torch.bfloat16, device="cpu"):
    shapes = [(40, 300), (300,), (7, 9)]
    return [torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in shapes]


@each_optimizer
@each_mode
def test_before_the_first_step_it_knows_the_bytes_and_the_route(device, make, mode):
    dtype, options = MODES[mode]
    optimizer = make(params := weights(dtype, device), **options)
    explanation = optimizer.explain()
    assert not optimizer.state
    give_grads(params, 0)
    assert (explanation.route == "buckets") == isinstance(optimizer._executor.plan(), list)
    optimizer.step()
    tensors = [x for p in params for x in (p, p.grad, *optimizer.state[p].values())]
    expected = sum(x.nbytes for x in tensors) / sum(p.numel() for p in params)
    assert explanation.device_bytes == pytest.approx(expected)
    assert explanation.host_bytes == explanation.disk_bytes == 0
    assert explanation.kernels == ("portable" if make is ElementwiseAdam else "native")


def test_the_rungs_of_the_ladder(tmp_path):
    def rung(in_backward=None, kind=FusedAdamW, **options):
        with kind(weights()[:1], **SEVEN_BYTES, **options) as optimizer:
            found = optimizer.explain(in_backward=in_backward)
        return [round(x) for x in (found.device_bytes, found.host_bytes, found.disk_bytes)]

    assert rung() == [7, 0, 0] and rung(True) == [5, 0, 0]
    assert rung(cpu_offload=True) == [4, 3, 0]
    assert rung(cpu_offload=True, offload_gradients=True) == [2, 7, 0]
    assert rung(cpu_offload=True, offload_gradients=True, swap_dir=tmp_path) == [2, 4, 3]
    assert rung(kind=AdamWorker) == [4, 9, 0]


def test_a_frozen_weight_counts_alone():
    params = [param.requires_grad_(False) for param in weights()]
    assert FusedAdamW(params, **SEVEN_BYTES).explain().device_bytes == 2


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "idle"),
    [
        (FusedAdamW, torch.bfloat16, {**SEVEN_BYTES, "rounding_seed": 1}, []),
        (AdamW8bit, torch.float32, {}, []),
        (FusedAdamW, torch.float32, SEVEN_BYTES, ["extra_weight_bits"]),
        (FusedAdamW, torch.float32, {"master_weights": True}, ["master_weights"]),
        (FusedAdamW, torch.float32, {"stochastic_rounding": True}, ["stochastic_rounding"]),
        (FusedAdamW, torch.float32, {"rounding_seed": 1}, ["rounding_seed"]),
        (FusedAdamW, torch.float32, {"cpu_offload": True}, ["cpu_offload"]),
        (FusedAdamW, torch.float32, {"buffer_bytes": 1 << 20}, ["buffer_bytes"]),
        (FusedAdamW, torch.float32, {"foreach": True}, ["foreach"]),
        (FusedSGD, torch.bfloat16, SEVEN_BYTES, ["state_dtype"]),
        (FusedAdafactor, torch.bfloat16, SEVEN_BYTES, ["state_dtype"]),
    ],
)
def test_each_option_without_effect_is_named_with_why(kind, dtype, options, idle):
    explanation = kind(weights(dtype), **options).explain()
    assert [*explanation.without_effect] == idle
    assert all(f"{name} has no effect, as " in str(explanation) for name in idle)
