"""Links the machine with the objects that `make build` made for the CUDA library."""

import fcntl
import re
import sys

from build_support import toolchain, toolkit
from build_support.ninja_file import NinjaFile
from tests.support.process import ROOT
from torchops_ds import _cuda

BUILT = ROOT / "build" / f"native-{sys.implementation.cache_tag}"
FOLDER = ROOT / "build" / "ptx-machine"
_HERE = ROOT / "tests" / "cuda" / "ptx"


def ptx_files():
    """By architecture, oldest first. nvcc leaves them beside its object file."""
    names = _cuda.kernels.description.partition(" for ")[2]
    numbers = dict.fromkeys(re.findall(r"arch=(\w+)", " ".join(toolkit.architecture_flags(names))))
    stem = BUILT / "csrc" / "ops" / "cuda" / "launch"
    return {n: stem.with_suffix(f".{n}.ptx" if len(numbers) > 1 else ".ptx") for n in numbers}


def build_library():
    plan = NinjaFile(FOLDER)
    command = [*toolchain.compile_command(), *toolchain.torch_flags()]
    objects = [plan.compile(path, command) for path in sorted(_HERE.glob("*.cpp"))]
    ours = ["ops/common/*.cpp", "ops/entries/*.cpp", "ops/cuda/*.c*", "registration/cuda.cpp"]
    objects += [BUILT / f"{path.relative_to(ROOT)}.o" for path in toolchain.sources(*ours)]
    wrapped = re.findall(r"^WRAP\((\w+)", (_HERE / "torch_calls.cpp").read_text(), re.MULTILINE)
    link = toolchain.link_command("-Wl,--no-undefined", *(f"-Wl,--wrap={f}" for f in wrapped))
    library = plan.link("libptx_machine.so", objects, link)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        plan.build(library)
    return library
