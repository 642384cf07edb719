"""Builds and runs tests/swap/native under the sanitizers."""

import os
import subprocess

import pytest

from tests.support.process import ROOT

SOURCES = ["csrc/ops/io/*.cpp", "csrc/ops/swap/*.cpp", "tests/swap/native/*.cpp"]
WRAPPED = ["pread", "pwrite", "fallocate", "syscall"]


@pytest.mark.parametrize(
    "sanitizer", ["thread", pytest.param("address,undefined", marks=pytest.mark.slow)]
)
def test_engine_and_queue_with_injected_faults(sanitizer, disk):
    # Two translation units, not twelve, keep this quick. --wrap needs the faults in their own.
    paths = [path for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]
    faults = ROOT / "tests/swap/native/faults.cpp"
    unity, program = disk / "unity.cpp", disk / "engine_test"
    unity.write_text("".join(f'#include "{path}"\n' for path in paths if path != faults))
    subprocess.run(
        [
            *(os.environ.get("CXX", "c++"), "-std=c++20", "-g1", "-pthread", f"-I{ROOT / 'csrc'}"),
            *(f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-U_FORTIFY_SOURCE"),
            *(f"-Wl,--wrap={name}" for name in WRAPPED),
            *(unity, faults, "-o", program),
        ],
        check=True,
    )
    result = subprocess.run([program, disk], capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr
