"""Compiler commands and flags shared by every native library."""

import importlib.util
import os
import platform
import shlex
from pathlib import Path

from .ninja_file import ROOT

CSRC = ROOT / "csrc"
GENERATED = ROOT / "build" / "generated"

# Only symbols of the LibTorch stable ABI as of 2.11, so that one binary serves later releases.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"

# Without contraction into FMA, every instruction set rounds alike and gives the same bits.
CXX_FLAGS = [
    *("-std=c++20", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-ffp-contract=off", "-fno-math-errno", "-Wno-missing-field-initializers"),
]

_AVX2 = ["-mavx2", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# csrc/ops/cpu/isa/ is compiled once for each of these; csrc/ops/cpu/dispatch.cpp picks one.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512_bf16": [*_AVX512, "-mavx512bf16"], "avx512": _AVX512, "avx2": _AVX2},
    "aarch64": {"neon": ["-DTORCHOPS_NEON"]},
}


def instruction_sets(machine: str = platform.machine()) -> dict[str, list[str]]:
    """The compiler flags of each instruction set of an architecture."""
    sets = {**INSTRUCTION_SETS.get(machine, {}), "baseline": []}
    return {name: [*flags, f"-DTORCHOPS_ISA={name}"] for name, flags in sets.items()}


def cxx() -> str:
    return os.environ.get("CXX", "c++")


def include_flags() -> list[str]:
    """Writes the list of rules, so that a header in csrc/ops/rules is all that a new one needs."""
    names = [path.stem for path in sources("ops/rules/*.h")]
    structs = ", ".join(name.title().replace("_", "") for name in names)
    includes = "".join(f'#include "ops/rules/{name}.h"\n' for name in names)
    text, header = f"{includes}#define TORCHOPS_RULES {structs}\n", GENERATED / "rule_list.h"
    if not header.exists() or header.read_text() != text:  # a newer file would rebuild everything
        GENERATED.mkdir(parents=True, exist_ok=True)
        header.write_text(text)
    return [f"-I{CSRC}", f"-I{GENERATED}"]


def compile_command() -> list[str]:
    return [cxx(), *CXX_FLAGS, *include_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]


def torch_directory() -> Path:
    """Where torch is installed. Importing it would take seconds and is not needed."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("building torchops_ds needs the headers of torch 2.11 or later")
    return Path(spec.origin).parent


def torch_flags() -> list[str]:
    return [STABLE_ABI, "-isystem", str(torch_directory() / "include")]


def link_command(*libraries: str) -> list[str]:
    """No rpath: `import torch` has loaded torch's libraries before ours is opened."""
    flags = shlex.split(os.environ.get("LDFLAGS", ""))
    search = f"-L{torch_directory() / 'lib'}"
    return [cxx(), "-shared", "-pthread", *flags, search, "-ltorch_cpu", *libraries]


def sources(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(CSRC.glob(pattern))]
