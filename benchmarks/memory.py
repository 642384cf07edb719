"""Bytes a parameter of Adam in 7 bytes, with its weight and gradient: measured, not added up."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from torchops_ds.optim import FusedAdam

from .harness import Result, timed
from .peers import MAX_GRAD_NORM, SEVEN_BYTES
from .workloads import GPT2, TINY, parameters

TARGET = 7.1


def peak_of_process() -> int:
    """Not ru_maxrss, which a process inherits from its parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _measure(work: str, path: Path) -> tuple[float, float]:
    """Seconds and bytes. The checkpoint that a load reads is the caller's, and does not count."""

    def build(params: list[torch.nn.Parameter]) -> FusedAdam:
        return FusedAdam(params, max_grad_norm=MAX_GRAD_NORM, **SEVEN_BYTES)

    warm = build(parameters(TINY[:2], torch.bfloat16))  # loads all code
    warm.step()
    warm.load_state_dict(warm.state_dict())
    saved = torch.load(path) if work == "load" else {}
    before, params = peak_of_process(), parameters(GPT2, torch.bfloat16)
    optimizer = build(params)
    seconds = timed(lambda: optimizer.load_state_dict(saved) if saved else optimizer.step())
    grown = peak_of_process() - before
    torch.save(optimizer.state_dict(), path)
    return seconds, grown / sum(param.numel() for param in params)


def run(options: argparse.Namespace) -> Iterator[Result]:
    title = "Memory of Adam in 7 bytes, GPT-2"
    if options.only not in title:
        return
    result = Result(title, {}, notes=[f"Bytes a parameter; the target is at most {TARGET}."])
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        path = Path(folder, "optimizer.pt")
        for work in ("first step", "load"):  # each in a new process, for its own peak
            output = subprocess.check_output([sys.executable, "-m", __name__, work, path])
            seconds, peak = map(float, output.split()[-2:])
            result.samples[work] = [seconds]
            result.notes.append(f"Peak in the {work}: {peak:.3f}")
        stored = path.stat().st_size / sum(torch.Size(shape).numel() for shape in GPT2)
        result.notes.append(f"With the checkpoint in place of the state: {4 + stored:.3f}")
    yield result


if __name__ == "__main__":
    print(*_measure(sys.argv[1], Path(sys.argv[2])))
