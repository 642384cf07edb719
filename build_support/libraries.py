"""Which sources make up each native library."""

import json
import shutil
import sysconfig
from pathlib import Path

import pybind11

from . import cuda, toolchain
from .ninja_file import NinjaFile
from .toolchain import sources


def build_libraries(extension: Path, build_directory: Path) -> None:
    """Build the extension module at the path `extension`, and what is shipped beside it."""
    plan = NinjaFile(build_directory)
    plain = toolchain.compile_command()
    with_torch = [*plain, *toolchain.torch_flags()]
    # Before torch's: 2.11 ships a pybind11 of its own, which refuses the stable ABI.
    python_headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    python_headers.append("-DNDEBUG")  # or pybind11 asks for the GIL at every reference

    # What every back end needs: argument checks, and the ops on top of a Backend.
    shared = [plan.compile(path, plain) for path in sources("ops/common/*.cpp")]
    shared += [plan.compile(path, with_torch) for path in sources("ops/entries/*.cpp")]

    objects = [
        plan.compile(path, plain)
        for path in sources("ops/cpu/*.cpp", "ops/io/*.cpp", "ops/swap/*.cpp", "ops/zenflow/*.cpp")
    ]
    objects += [
        plan.compile(path, [*plain, *python_headers, *toolchain.torch_flags()])
        for path in sources("registration/*.cpp", "registration/python/*.cpp")
        if path.name != "cuda.cpp"
    ]
    objects += [
        plan.compile(path, [*with_torch, *flags], f".{name}")
        for name, flags in toolchain.instruction_sets().items()
        for path in sources("ops/cpu/isa/*.cpp")
    ]
    module = plan.link(extension.name, [*shared, *objects], toolchain.link_command())
    plan.build(module)
    install(module, extension.parent)

    # One from an earlier build would no longer match the module.
    (extension.parent / cuda.LIBRARY).unlink(missing_ok=True)
    cuda_library, facts = cuda.build(plan, shared)
    if cuda_library is not None:
        install(cuda_library, extension.parent)
    (extension.parent / "_build_info.json").write_text(json.dumps({"cuda": facts}))


def install(library: Path, package: Path) -> None:
    package.mkdir(parents=True, exist_ok=True)
    # A running process may have the old file mapped; overwriting it in place would crash it.
    (package / library.name).unlink(missing_ok=True)
    shutil.copy(library, package)
