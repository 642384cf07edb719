"""Bytes a parameter, as the growth of a process's peaks from a shallow model to a deep one.

Activations and fixed buffers drop out of that slope. Each depth runs in a process of its own, as
the peak of a process never falls.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

import torch

from .memory import peak_of_process


def use_some_device() -> torch.device:
    """A GPU, or else the toy device."""
    if not torch.accelerator.is_available():
        importlib.import_module("examples.toy_device")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "toy"
    return torch.device(torch.accelerator.current_accelerator() or "cpu")


def print_peaks(model: torch.nn.Module) -> None:
    device = torch.accelerator.max_memory_allocated()
    is_simulated = use_some_device().type == "toy"  # then its memory is the process's too
    peaks = {"device": device, "host": peak_of_process() - device * is_simulated}
    print(json.dumps({**peaks, "count": sum(param.numel() for param in model.parameters())}))


def notes(
    module: str, depths: Sequence[int], way: str, targets: Mapping[str, float]
) -> Iterator[str]:
    """`python -m MODULE DEPTH WAY` must end in `print_peaks`."""
    # So that malloc gives freed tensors back, and the peak counts only what is in use.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    commands = ([sys.executable, "-m", module, str(depth), way] for depth in depths)
    few, many = (
        json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
        for command in commands
    )
    for place in ("device", "host"):
        slope, verdict = (many[place] - few[place]) / (many["count"] - few["count"]), ""
        if place in targets:
            verdict = f"; target {targets[place]} {'met' if slope <= targets[place] else 'MISSED'}"
        yield f"{way}, {place}: {slope:.3f} bytes a parameter{verdict}"
