"""The CUDA library, which is optional: see docs/cuda.md."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import toolchain
from .ninja_file import NinjaFile
from .toolchain import sources

LIBRARY = "libtorchops_cuda.so"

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
        """The toolkit, if it suits the torch that we build against."""
        torch_cuda = runpy.run_path(str(toolchain.torch_directory() / "version.py"))["cuda"]
        if torch_cuda is None:
            raise Unavailable("the torch that it was built against has no CUDA")
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
        nvcc = next(filter(None, map(shutil.which, places)), None)
        if nvcc is None:
            raise Unavailable(f"found no {' or '.join(places)}")
        release = re.search(r"release ((\d+)\.\d+)", _output_of([nvcc, "--version"]))
        if release is None or release[2] != torch_cuda.partition(".")[0]:
            version = release[1] if release else "an unknown version"
            raise Unavailable(f"{nvcc} is of CUDA {version}, and torch of CUDA {torch_cuda}")
        return Toolkit(nvcc, release[1])

    def default_architectures(self) -> str:
        release = tuple(map(int, self.version.split(".")))
        return next(names for since, names in _ARCHITECTURES_SINCE.items() if release >= since)

    def compile_command(self, architectures: str) -> list[str]:
        # Without contraction into FMA, as on the CPU: both then round alike.
        return [
            *(self.nvcc, "-ccbin", toolchain.cxx(), "-std=c++20", "-O2", "-fmad=false"),
            *("-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"),
            *toolchain.include_flags(),
            *toolchain.torch_flags(),
            *architecture_flags(architectures),
        ]

    def runtime_flags(self, architectures: str) -> list[str]:
        """Links a private copy of the CUDA runtime. Only nvcc knows where its toolkit keeps it."""
        steps = _output_of([*self.compile_command(architectures), "--dryrun", "-c", "any.cu"])
        folders = shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)$", steps, re.MULTILINE)))
        return [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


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


def build(plan: NinjaFile, shared: Sequence[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Build the library if we can. Returns it, and what torchops_ds/_cuda.py should know."""
    switch = os.environ.get("TORCHOPS_DS_CUDA", "")
    if switch not in ("", "0", "1"):
        raise SystemExit(f"TORCHOPS_DS_CUDA: expected 0, 1 or nothing, got {switch!r}")
    if switch == "0":
        return None, {"skipped": "TORCHOPS_DS_CUDA was 0"}
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    try:
        toolkit = Toolkit.find()
        architectures = chosen or toolkit.default_architectures()
        library = _compile_and_link(plan, shared, toolkit, architectures)
    except Unavailable as reason:
        if switch == "1":
            raise SystemExit(f"TORCHOPS_DS_CUDA=1 demands the CUDA kernels, but {reason}") from None
        # Not warnings.warn, which a filter could turn into a failed install.
        print(f"warning: torchops_ds is built without CUDA kernels: {reason}", file=sys.stderr)
        return None, {"skipped": str(reason)}
    return library, {"library": LIBRARY, "cuda": toolkit.version, "architectures": architectures}


def _compile_and_link(
    plan: NinjaFile, shared: Sequence[Path], toolkit: Toolkit, architectures: str
) -> Path:
    host = [*toolchain.compile_command(), *toolchain.torch_flags(), "-DUSE_CUDA"]
    # The tests run the PTX that this leaves beside the object file.
    keep = ["--keep", f"--keep-dir={plan.directory / 'csrc' / 'ops' / 'cuda'}"]
    device = [*toolkit.compile_command(architectures), *keep]
    objects = [plan.compile(path, device) for path in sources("ops/cuda/*.cu")]
    objects += [
        plan.compile(path, host) for path in sources("ops/cuda/*.cpp", "registration/cuda.cpp")
    ]
    link = toolchain.link_command("-ltorch_cuda", *toolkit.runtime_flags(architectures))
    library = plan.link(LIBRARY, [*objects, *shared], [*link, "-Wl,--no-undefined"])
    try:
        plan.build(library)
    except subprocess.CalledProcessError as error:
        raise Unavailable(
            f"the build with nvcc {toolkit.version} failed (`pip install -v` shows its messages)"
        ) from error
    return library
