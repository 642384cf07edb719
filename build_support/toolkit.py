"""Finds a CUDA compiler that works: the machine's own, or else NVIDIA's from PyPI.

`python -m build_support.toolkit` prints what pip must install first, for a build without isolation.
"""

import importlib.metadata
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import toolchain

_OLDEST, _FIRST_ON_PYPI = 12, 13
_ON_PYPI = "cuda-toolkit[nvcc,cccl]"

# Each entry adds about twenty seconds. 8.0 runs on every 8.x, and later GPUs compile the PTX.
_ARCHITECTURES_SINCE = {(12, 8): "7.5 8.0 9.0 10.0 12.0+PTX", (0, 0): "7.5 8.0 9.0+PTX"}

# The names that TORCH_CUDA_ARCH_LIST may use instead of numbers.
_FAMILIES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 12.0",
}


class Unavailable(Exception):
    """Why the library is not built."""


def architecture_flags(architectures: str) -> list[str]:
    """nvcc's flags for a list in the notation of TORCH_CUDA_ARCH_LIST."""
    for family, numbers in _FAMILIES.items():
        architectures = architectures.replace(family, f"{numbers}+PTX")
    flags = []
    for entry in re.split(r"[\s;,]+", architectures.strip(" \t;,")):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", entry)
        if match is None:
            expected = "entries such as 8.6 or 9.0+PTX"
            raise Unavailable(f"TORCH_CUDA_ARCH_LIST: expected {expected}, got {entry!r}")
        number = match[1] + match[2]
        kinds = ["sm", "compute"] if match[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return list(dict.fromkeys(flags))


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str

    @staticmethod
    def find() -> "Toolkit":
        """The first that suits the torch that we build against, the C++ compiler and the GPUs."""
        torch_cuda, reasons = _torchs_cuda(), []
        for nvcc in _candidates():
            try:
                return Toolkit._tried(nvcc, torch_cuda)
            except Unavailable as reason:
                reasons.append(str(reason))
        if requirement := _on_pypi(torch_cuda):
            reasons.append(f"for NVIDIA's own, run: pip install '{requirement}'")
        raise Unavailable("; ".join(reasons))

    @staticmethod
    def _tried(name: str, torch_cuda: str) -> "Toolkit":
        if (nvcc := shutil.which(name)) is None:
            raise Unavailable(f"found no {name}")
        release = re.search(r"release (\d+\.\d+)", _output_of([nvcc, "--version"]))
        # An older one serves, as its runtime is linked in. A newer one may want a newer driver.
        if release is None or not _OLDEST <= _major(release[1]) <= _major(torch_cuda):
            version = release[1] if release else "an unknown version"
            raise Unavailable(f"{nvcc} is of CUDA {version}, and torch of CUDA {torch_cuda}")
        toolkit = Toolkit(nvcc, release[1])
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.cu")).write_text("#include <cuda_bf16.h>\n")
            _output_of([*toolkit.compile_command(), "-E", str(source), "-o", f"{source}.ii"])
        return toolkit

    def architectures(self) -> str:
        return os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or self.default_architectures()

    def default_architectures(self) -> str:
        release = tuple(map(int, self.version.split(".")))
        return next(names for since, names in _ARCHITECTURES_SINCE.items() if release >= since)

    def compile_command(self, architectures: str = "") -> list[str]:
        # Without contraction into FMA, as on the CPU: both then round alike.
        return [
            *(self.nvcc, "-ccbin", toolchain.cxx(), "-std=c++20", "-O2", "-fmad=false"),
            *("-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"),
            *toolchain.include_flags(),
            *toolchain.torch_flags(),
            *architecture_flags(architectures or self.architectures()),
        ]

    def runtime_flags(self) -> list[str]:
        """Links a private copy of the CUDA runtime. Only nvcc knows where its toolkit keeps it."""
        steps = _output_of([self.nvcc, "-ccbin", toolchain.cxx(), "--dryrun", "-c", "any.cu"])
        folders = shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)$", steps, re.MULTILINE)))
        # PyPI's has it in lib, though its nvcc names lib64.
        folders += [each.removesuffix("64") for each in folders if each.endswith("lib64")]
        return [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


def requirements() -> list[str]:
    """What pip must install for the CUDA library to be built."""
    if os.environ.get("TORCHOPS_DS_CUDA") == "0":
        return []
    try:
        requirement = _on_pypi(_torchs_cuda())
    except Unavailable:
        return []
    try:
        Toolkit.find()
    except Unavailable:
        return [requirement] if requirement else []
    return []


def _torchs_cuda() -> str:
    if (found := runpy.run_path(str(toolchain.torch_directory() / "version.py"))["cuda"]) is None:
        raise Unavailable("the torch that it was built against has no CUDA")
    return found


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _on_pypi(torch_cuda: str) -> str | None:
    """The release that torch has itself, so that none of its packages is replaced."""
    if _major(torch_cuda) < _FIRST_ON_PYPI:
        return None
    try:
        return f"{_ON_PYPI}=={importlib.metadata.version('cuda-toolkit')}"
    except importlib.metadata.PackageNotFoundError:
        return f"{_ON_PYPI}=={torch_cuda}.*"


def _candidates() -> Iterator[str]:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    yield from [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from (str(each.locate()) for each in package.files or () if each.name == "nvcc")


def _output_of(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unavailable(f"{command[0]} does not run: {error}") from error
    output = result.stdout + result.stderr
    if result.returncode != 0:
        last_line = output.strip().rpartition("\n")[2]
        raise Unavailable(f"{command[0]} failed: {' '.join(last_line.split())}")
    return output


if __name__ == "__main__":
    print(*requirements())
