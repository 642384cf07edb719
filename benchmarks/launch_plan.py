"""The host's part of a CUDA step, with a stand-in for the runtime that only counts launches."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module

from torchops_ds import _cuda
from torchops_ds.optim import FusedAdam

from .harness import Result, timed
from .workloads import GPT2, TINY, parameters

_WORKLOADS = {"1,000 tensors": TINY, "GPT-2": GPT2}


def _measure(workload: str, rounds: int) -> list[object]:
    machine = import_module("tests.cuda.ptx.library")
    machine.serve_the_cpu()
    step = FusedAdam(parameters(_WORKLOADS[workload])).step
    planning, whole = [], []
    for _ in range(rounds):
        with machine.controlled(dry=True) as seen:
            whole.append(float(timed(step)))
            planning.append(seen.nanoseconds / 1e9)
            note = f"{seen.launches} launches with {seen.argument_bytes} bytes of arguments."
    return [{"planning": planning, "the whole step": whole}, note]


def run(options: argparse.Namespace) -> Iterator[Result]:
    for workload in _WORKLOADS if _cuda.kernels.register else ():
        title = f"Planning CUDA launches, {workload}"
        if options.only in title:  # in a new process, as the stand-in takes the CPU's ops for good
            command = [sys.executable, "-m", __name__, workload, str(10 * options.rounds)]
            samples, note = json.loads(subprocess.check_output(command).splitlines()[-1])
            yield Result(title, samples, notes=[note])


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], int(sys.argv[2]))))
