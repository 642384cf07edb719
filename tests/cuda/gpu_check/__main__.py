"""Builds, tests, sanitizes and times the CUDA kernels on a GPU, with what is installed there."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from .stages import STAGES, GpuCheck

REQUIRED = ["torch", "setuptools", "ninja", "pybind11", "pytest", "numpy", "tqdm"]


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--rehearse", action="store_true", help="run what needs no GPU, on the CPU")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="for the logs")
    parser.add_argument("--seconds", type=int, default=570, help="the limit for each stage")
    half = max(2, min(8, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--processes", type=int, default=half, help="that share the tests")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"STAGE: expected any of {', '.join(STAGES)}, got {min(unknown)}")
    if options.processes < 1:
        parser.error(f"--processes: expected at least 1, got {options.processes}")
    if missing := [name for name in REQUIRED if importlib.util.find_spec(name) is None]:
        sys.exit(f"gpu-check installs nothing, and {sys.executable} lacks {', '.join(missing)}")
    check = GpuCheck(options.out, options.rehearse, options.seconds, options.processes)
    sys.exit(0 if check.run_stages(options.stages or STAGES) else 1)


if __name__ == "__main__":
    main()
