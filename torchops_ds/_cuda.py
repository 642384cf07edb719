"""Loads the CUDA library, and stands in for it where it is missing. See docs/cuda.md."""

import contextlib
import ctypes
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import _C, _library
from .portable.kernels import portable_kernel

portable_ops: list[str] = []
"""The ops whose CUDA key got the portable kernel."""


class Kernels(NamedTuple):
    register: Callable[[bytes, int], bytes | None] | None
    """Gives an op its kernel, and returns what went wrong. None if there are no kernels."""
    description: str


def load(package: Path) -> Kernels:
    """Loading starts no driver, so the process can still fork."""
    try:
        build = json.loads((package / "_build_info.json").read_text(encoding="utf-8"))["cuda"]
        if "skipped" in build:
            return Kernels(None, f"not built: {build['skipped']}")
        built_with, torch_cuda = build["cuda"], torch.version.cuda
        if torch_cuda is None:
            return Kernels(None, f"not loaded: torch {torch.__version__} has no CUDA")
        # pip builds against a torch of its own choice. A driver that runs the user's may be older.
        needed = _major(built_with)
        if needed > _major(torch_cuda) and needed > (most := _drivers_cuda()):
            return Kernels(None, f"not loaded: {_too_new(built_with, most, torch_cuda)}")
        register = ctypes.CDLL(str(package / build["library"])).torchops_register_cuda_kernel
    except (OSError, ValueError, AttributeError) as error:  # a file is missing or damaged
        return Kernels(None, f"not loaded: {error}")
    register.argtypes, register.restype = [ctypes.c_char_p, ctypes.c_void_p], ctypes.c_char_p
    return Kernels(register, f"built with CUDA {built_with} for {build['architectures']}")


def _drivers_cuda() -> int:
    """The last major version of CUDA that the driver runs, or 0. Asking does not start it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _too_new(built_with: str, most: int, torch_cuda: str) -> str:
    driver = f"the driver runs only CUDA {most}" if most else "there is no driver"
    return (
        f"built with CUDA {built_with}, but {driver}. Update the driver, or get a toolkit for CUDA "
        f"{torch_cuda} and run in a clone: "
        "CUDA_HOME=TOOLKIT pip install --force-reinstall --no-deps ."
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


kernels = load(Path(__file__).parent)


def register_kernel(op: str) -> None:
    """Serve the CUDA key of an optimizer op, unless another package does."""
    if _library.has_kernel(op, "CUDA"):
        return
    if kernels.register is None:
        _library.register(op, "CUDA", functools.partial(_stand_in, op))
        if _library.has_kernel(op, "CUDA"):  # not beside another package's kernel for all devices
            portable_ops.append(op)
    elif failure := kernels.register(op.encode(), _C.error_raiser()):
        raise ImportError(f"torchops_ds cannot register {op} for CUDA: {failure.decode()}")


def _stand_in(op: str, *arguments: Any, **options: Any) -> torch.Tensor | None:
    if torch.version.hip is None:  # AMD's GPUs have this key too, and no library to miss
        _warn_once()
    return portable_kernel(op, *arguments, **options)


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"torchops_ds runs its slower, portable kernels on CUDA tensors, as its CUDA kernels were "
        f"{kernels.description}",
        RuntimeWarning,
        stacklevel=1,
    )
