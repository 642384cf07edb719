"""How long the first compiled step takes, each in a new process with no cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch

from torchops_ds.optim import FusedAdam

from .harness import Result
from .workloads import parameters

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "FusedAdam": FusedAdam,
    "torch AdamW": torch.optim.AdamW,
}


def _time_first_step(name: str, count: int) -> float:
    step = torch.compile(_OPTIMIZERS[name](parameters([(64, 64)] * count)).step)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _in_new_process(name: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, name, str(count)]
        output = subprocess.check_output(command, env=environment)
    return float(output.split()[-1])


def run(options: argparse.Namespace) -> Iterator[Result]:
    title = "Compiling the step, 150 tensors"
    if options.only in title:
        samples = {name: [_in_new_process(name, 150)] for name in _OPTIMIZERS}
        yield Result(title, samples, {"torch AdamW": 10.0}, ["One round: the peer takes minutes."])
    title = "Compiling the step, 1,000 tensors against 100"
    if options.only in title:
        samples = {f"{n} tensors": [_in_new_process("FusedAdam", n)] for n in (1000, 100)}
        yield Result(title, samples, {"100 tensors": 1 / 12})


if __name__ == "__main__":
    print(_time_first_step(sys.argv[1], int(sys.argv[2])))
