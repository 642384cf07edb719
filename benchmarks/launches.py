"""How many kernels a portable step launches. Counting them on the CPU needs no GPU."""

import argparse
import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from torchops_ds._declarations import COMPUTING_OPS
from torchops_ds.optim import FusedAdamW
from torchops_ds.portable import fusion
from torchops_ds.portable.kernels import portable_kernel

from .harness import Result
from .peers import MAX_GRAD_NORM, SEVEN_BYTES
from .workloads import GPT2, LLAMA_1B, Shapes

TITLE = "Launches of the portable kernels in 7 bytes"
_TARGET = 1000
_WITHOUT_A_LAUNCH = {
    f"aten::{name}"
    for name in (
        *("view", "reshape", "detach", "detach_", "slice", "select", "unbind", "split", "to"),
        *("expand", "unsqueeze", "permute", "empty", "new_empty", "set_", "lift_fresh"),
        "promote_types",
    )
}


@contextlib.contextmanager
def portable_kernels(key: str) -> Iterator[None]:
    """In the place of the native ones, for this dispatch key."""
    with torch.library._scoped_library("deepspeed", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding a kernel
            for op in COMPUTING_OPS:
                library.impl(op, functools.partial(portable_kernel, op), key)
        yield


def launches_of(step: Callable[[], object]) -> int:
    """The compiled graphs that it calls, and the outermost torch ops that compute."""

    def is_one(event: torch.autograd.profiler_util.FunctionEvent) -> bool:
        if event.name.startswith("Torch-Compiled Region"):
            return True
        parent = event.cpu_parent
        is_outermost = parent is None or parent.name.startswith("deepspeed::")
        computes = event.name.startswith("aten::") and event.name not in _WITHOUT_A_LAUNCH
        return is_outermost and computes

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(map(is_one, profile.events()))


def _count(shapes: Shapes, switch: str, max_grad_norm: float = 0.0) -> int:
    params = [torch.ones(shape, dtype=torch.bfloat16) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = FusedAdamW(params, max_grad_norm=max_grad_norm, rounding_seed=0, **SEVEN_BYTES)
    with portable_kernels("CPU"), mock.patch.dict(os.environ, {fusion.SWITCH: switch}):
        optimizer.step()  # makes the state, and compiles
        return launches_of(optimizer.step)


def run(options: argparse.Namespace) -> Iterator[Result]:
    if options.only not in TITLE:
        return
    notes = [f"GPT-2, eager: {_count(GPT2, '0'):,}", f"GPT-2, fused: {_count(GPT2, '1'):,}"]
    billions = sum(map(math.prod, LLAMA_1B)) / 1e9
    for name, limit in {"fused": 0.0, "fused, with clipping": MAX_GRAD_NORM}.items():
        count = _count(LLAMA_1B, "1", limit)
        verdict = f"target {_TARGET} a billion {'met' if count <= _TARGET * billions else 'MISSED'}"
        notes.append(f"A Llama of {billions:.2f} billion, {name}: {count:,}; {verdict}")
    yield Result(TITLE, {}, notes=notes)
