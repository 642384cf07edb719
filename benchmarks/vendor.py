"""What a vendor gains by replacing `fused_step_`, on the toy device."""

import argparse
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torchops_ds import optim

from .harness import Result, Seconds, compare, timed
from .peers import SEVEN_BYTES

_CLASSES: dict[str, dict[str, Any]] = {
    "FusedAdamW": {},
    "FusedAdafactor": {},
    "FusedAdagrad": {},
    "FusedLamb": {},
    "FusedLion": {},
    "FusedMuon": {},
    "FusedSGD": {"momentum": 0.9},
}


def _step_of(name: str) -> Any:
    params = [torch.randn(64, 4096).bfloat16().to("toy") for _ in range(4)]
    for param in params:
        param.grad = torch.randn(param.shape).bfloat16().to("toy")
    return getattr(optim, name)(params, **_CLASSES[name], **SEVEN_BYTES).step


def _with_the_kernel(step: Any) -> Seconds:
    from examples.toy_device import fused_step

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        library = fused_step.register()
    seconds = timed(step)
    del library
    return seconds


def run(options: argparse.Namespace) -> Iterator[Result]:
    import examples.toy_device  # noqa: F401

    for name in _CLASSES:
        if options.only in (title := f"A vendor's fused_step_ on the toy device: {name}, 7 bytes"):
            steps = {"the vendor's": functools.partial(_with_the_kernel, _step_of(name))}
            yield compare(title, {**steps, "portable": _step_of(name)}, options.rounds)
