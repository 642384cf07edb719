"""Runs in a copy of the package that has the two codecs of this folder."""

import sys
from typing import ClassVar

import torch

import examples.toy_device  # noqa: F401
import torchops_ds
from tests.support.steps import assert_same_bits
from tests.support.training import snapshot, through_a_file
from tests.swap.twins import SMALLEST
from torchops_ds.optim import ElementwiseOptimizer, FusedLion, FusedSGD, State

ROOT = sys.argv[1]
assert torchops_ds.__file__.startswith(ROOT)
FILE = {"swap_dir": f"{ROOT}/swap", "buffer_bytes": SMALLEST}
STORES = [("cpu", {}), ("cpu", FILE), ("toy", {"cpu_offload": True, "buffer_bytes": SMALLEST})]
STORES += [("toy", {}), ("toy", FILE), ("toy", {"cpu_offload": True, **FILE})]


class Momentum(ElementwiseOptimizer):
    states: ClassVar = {"mean": State()}

    @staticmethod
    def update(weight, grad, state, step, lr):
        mean = state["mean"] * 0.5 + grad
        return weight - lr * mean, {"mean": mean}


def fitted(kind, device, **options):
    """Six steps towards a target, with a checkpoint in between."""
    generator = torch.Generator().manual_seed(0)
    targets = [
        torch.randn(shape, generator=generator) for shape in [(301, 233), (7,), (4, 5, 3, 3)]
    ]
    targets[2] = targets[2].contiguous(memory_format=torch.channels_last)
    params, saved = [torch.zeros_like(target).to(device) for target in targets], None
    for _ in range(2):
        with kind(params, rounding_seed=0, **options) as optimizer:
            if saved:
                optimizer.load_state_dict(saved)
            for _ in range(3):
                for param, target in zip(params, targets, strict=True):
                    param.grad = param - target.to(device)
                optimizer.step()
            saved, result = through_a_file(optimizer), snapshot(optimizer)
    return [{key: x.cpu() for key, x in each.items()} for each in result], targets[0]


for dtype, nbytes in {torch.float8_e5m2: 1, torch.int4: 0.5 + 4 / 64}.items():
    for kind, options in {FusedSGD: {"momentum": 0.5}, Momentum: {}, FusedLion: {}}.items():
        exact, target = fitted(kind, "cpu", lr=0.25, **options)
        results = [
            fitted(kind, device, lr=0.25, state_dtype=dtype, **options, **store)[0]
            for device, store in STORES
        ]
        for result in results[1:]:
            assert_same_bits(result, results[0])
        first = results[0][0]
        assert 0 < (first["p"] - exact[0]["p"]).norm() < 0.15 * target.norm(), (dtype, kind)
        held = sum(x.nbytes for key, x in first.items() if key != "p") / target.numel()
        assert abs(held - nbytes) < 0.001, held
