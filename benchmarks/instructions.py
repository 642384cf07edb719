"""How many instructions a GPU thread runs for an element. Counting them needs no GPU."""

import argparse
import heapq
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import torchops_ds
from torchops_ds import _cuda
from torchops_ds.cli.table import format_table
from torchops_ds.optim import FusedAdam

from .harness import Result
from .peers import SEVEN_BYTES
from .workloads import parameters

TITLE = "CUDA instructions for an element of 7-byte Adam"
_KERNEL = r"\w+PassINS_4Adam6UpdateE\w+WidthE5E\w+"  # 5 is kSevenBytes in csrc/ops/cuda/plan.h
_ELEMENTS_OF_A_THREAD, _TARGET = 8, 120


def _cuobjdump(*options: str) -> str:
    """The CUDA toolkit has the program, and so has the triton that comes with torch."""
    folders = [os.environ["PATH"]]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).with_name("backends") / "nvidia" / "bin"))
    path = os.pathsep.join(folders)
    library = Path(torchops_ds.__file__).with_name("libtorchops_cuda.so")
    command = [
        shutil.which("cuobjdump", path=path) or "cuobjdump",
        "-arch=sm_90",
        *options,
        str(library),
    ]
    return subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})


def usual_round(listing: str) -> list[str]:
    """The shortest way round the loop that stores the weights, with no call.

    That leaves out the rare work: subnormal roots and quotients, and codes below their range.
    """
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", listing)
    code = {int(address, 16): text for address, text in lines}
    (store,) = [address for address, text in code.items() if "STG.E.128" in text]

    def following(address: int) -> list[int]:
        text = code[address]
        if not re.search(r"\b(BRA|EXIT|RET|CALL)\b", text):
            return [address + 16]
        jumps = [int(text.split()[-1], 16)] if "BRA" in text else []
        return jumps + [address + 16] * bool(re.search(r"\bU?P\d|\.DIV", text))

    ways, seen = [(1, [store])], set()
    while True:
        length, way = heapq.heappop(ways)
        for address in following(way[-1]):
            if address == store:
                return [code[each] for each in way]
            if address not in seen:
                seen.add(address)
                heapq.heappush(ways, (length + 1, [*way, address]))


def _machine_code() -> list[str]:
    usage = re.search(rf"({_KERNEL}):\s+REG:(\d+) STACK:(\d+)", _cuobjdump("-res-usage"))
    if usage is None:
        return ["There is no machine code for sm_90. Add 9.0 to TORCH_CUDA_ARCH_LIST."]
    count = len(usual_round(_cuobjdump("-sass", "-fun", usage[1]))) / _ELEMENTS_OF_A_THREAD
    verdict = "met" if count <= _TARGET else "MISSED"
    return [
        f"sm_90 machine code, in the loop: {count:.1f}; target {_TARGET} {verdict}",
        f"{usage[2]} registers, and {usage[3]} bytes of stack",
    ]


def _print_emulated() -> None:
    machine = importlib.import_module("tests.cuda.ptx.library")
    machine.serve_the_cpu()
    (param,) = parameters([(1 << 18,)], torch.bfloat16)
    step = FusedAdam([param], **SEVEN_BYTES).step
    step()
    with machine.controlled() as seen:
        step()
        print(f"PTX on the emulator, whole step: {seen.instructions / param.numel():.1f}")
    shapes = importlib.import_module("tests.cuda.shapes")
    rows = [("instructions / accesses", *shapes.KINDS)]
    for name in shapes.SHAPES:
        every = (shapes.counts(machine.controlled, kind, name) for kind in shapes.KINDS)
        rows.append((name, *(f"{count:.0f} / {accesses:.1f}" for count, accesses in every)))
    print(format_table(rows))


def run(options: argparse.Namespace) -> Iterator[Result]:
    if _cuda.kernels.register and options.only in TITLE:
        # In a new process, as the emulator takes the CPU's ops for good.
        emulated = subprocess.check_output([sys.executable, "-m", __name__], text=True)
        yield Result(TITLE, {}, notes=[*_machine_code(), emulated[emulated.index("PTX on") :]])


if __name__ == "__main__":
    _print_emulated()
