"""A step of SwappedAdam against only reading and writing its state, and its peak memory."""

import argparse
import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchops_ds.compat.async_io import aio_handle
from torchops_ds.optim import FusedAdam, SwappedAdam

from . import peers
from .harness import Contender, Result, compare
from .swapping import MIB, fastest, locked_noise
from .workloads import GPT2, parameters

BUDGET, ALLOWANCE = 128 * MIB, 64 * MIB


def _swapped_adam(params: peers.Params, folder: str) -> SwappedAdam:
    return SwappedAdam(
        params, peers.LR, weight_decay=peers.WEIGHT_DECAY, swap_dir=folder, buffer_bytes=BUDGET
    )


def _only_io(state: torch.Tensor, path: Path, together: bool, *settings: Any) -> Contender:
    reader, writer = aio_handle(*settings), aio_handle(*settings)
    first, second = state.chunk(2)

    def in_turn() -> None:
        reader.sync_pread(state, path)
        reader.sync_pwrite(state, path)

    def at_once() -> None:
        halves = (first, path, 0), (second, path, first.nbytes)
        for written, read in (halves, halves[::-1]):
            writer.async_pwrite(*written)
            reader.sync_pread(*read)
            writer.wait()

    return at_once if together else in_turn


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def _peak_memory(copies: int, folder: str, threads: int) -> int:
    """How far the resident set rises over the constructor and two steps."""
    torch.set_num_threads(threads)
    FusedAdam(parameters([(1,)])).step()  # any optimizer makes torch import its compiler
    model = parameters(GPT2)
    params = [*model]
    # The copies share their gradients, so that the run fits in 6 GB.
    for original in model * (copies - 1):
        params.append(torch.nn.Parameter(original.detach().clone()))
        params[-1].grad = original.grad
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    with _swapped_adam(params, folder) as optimizer:
        optimizer.step()
        optimizer.step()
    return _status_bytes("VmHWM") - before


def _memory_note(copies: int, folder: str) -> str:
    with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
        peak = fresh_process.apply(_peak_memory, (copies, folder, torch.get_num_threads()))
    verdict = "met" if peak <= BUDGET + ALLOWANCE else "MISSED"
    return (
        f"peak above parameters and gradients, {copies} x GPT-2: {peak / MIB:.0f} MiB "
        f"(target {(BUDGET + ALLOWANCE) // MIB} {verdict})"
    )


def _step_time(title: str, folder: str, rounds: int) -> Result:
    params, path = parameters(GPT2), Path(folder, "state")
    state = locked_noise(aio_handle, 2 * sum(param.nbytes for param in params))
    aio_handle().sync_pwrite(state, path)
    floors = {
        "read its state, then write it": fastest(partial(_only_io, state, path, False)),
        "read and write it at once": fastest(partial(_only_io, state, path, True)),
    }
    with _swapped_adam(params, folder) as optimizer:
        contenders = {"SwappedAdam": optimizer.step, **floors}
        return compare(title, contenders, rounds, dict.fromkeys(floors, 1 / 1.25))


def _many_groups(title: str, folder: str, rounds: int) -> Result:
    with contextlib.ExitStack() as stack:
        steps = {}
        for count in (3000, 300):
            groups = [{"params": [param]} for param in parameters([(8, 768)] * count)]
            optimizer = stack.enter_context(SwappedAdam(groups, swap_dir=folder))
            steps[f"{count:,} groups"] = optimizer.step
        return compare(title, steps, rounds, {"300 groups": 1 / 12})


def run(options: argparse.Namespace) -> Iterator[Result]:
    title = f"SwappedAdam, fp32, GPT-2, {BUDGET // MIB} MiB of buffers"
    if options.only in title:
        with tempfile.TemporaryDirectory(dir=options.out) as folder:
            result = _step_time(title, folder, options.rounds)
            result.notes += [_memory_note(copies, folder) for copies in (1, 10)]
        yield result
    if options.only in (title := "SwappedAdam, a group for each tensor of 8 x 768"):
        with tempfile.TemporaryDirectory(dir=options.out) as folder:
            yield _many_groups(title, folder, options.rounds)
