"""Show versions, the instruction set in use, and each op's back ends."""

import argparse
import platform

import torch

from .. import _C, __version__, _cuda, _library
from .._declarations import PACKED_OP
from .table import format_table

_BACK_ENDS = {"CPU": "CPU", "CUDA": "CUDA", "PrivateUse1": "PrivateUse1", "fake": "Meta"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(arguments: argparse.Namespace) -> int:
    supported = ", ".join(_C.supported_instruction_sets())
    facts = [
        ("torchops_ds", __version__),
        ("torch", torch.__version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("instruction set", f"{_C.instruction_set()} (this CPU runs {supported})"),
        ("threads", str(torch.get_num_threads())),
        ("CUDA kernels", _cuda.kernels.description),
    ]
    names = [op for op in _library.op_names if op != PACKED_OP]
    ops = [(op, *(_cell(op, key) for key in _BACK_ENDS.values())) for op in names]
    print(format_table(facts), format_table([("op", *_BACK_ENDS), *ops]), sep="\n\n")
    return 0


def _cell(op: str, key: str) -> str:
    if key == "CUDA" and op in _cuda.portable_ops:
        return "portable"
    return "yes" if _library.has_kernel(op, key) else "no"
