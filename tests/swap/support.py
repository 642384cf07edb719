"""What the swap tests share."""

import contextlib
import os
import resource
import textwrap
from pathlib import Path

import torch

from tests.support.process import run_python

MIB = 1 << 20


def noise(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, (size,), dtype=torch.uint8, generator=generator)


def raw(tensor):
    """The bytes that a swap file of this tensor must hold."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def status_kib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def io_threads():
    count = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            count += name.read_text() == "torchops_io\n"
    return count


def open_files(directory):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if os.path.realpath(link).startswith(str(directory))]


def run_program(program, directory, **options):
    return run_python("-c", textwrap.dedent(program), cwd=directory, timeout=240, **options)
