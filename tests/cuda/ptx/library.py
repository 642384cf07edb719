"""A pytest plugin that replaces the CPU kernels by the CUDA ones, for the rest of the process."""

import contextlib
import ctypes
import functools
import os

import numpy as np

from torchops_ds import _C
from torchops_ds._declarations import COMPUTING_OPS, PACKED_OP

from . import assembler, build

ARCHITECTURE = "TORCHOPS_DS_TEST_PTX"
"""A variable that names one of `build.ptx_files()`, in place of the newest."""

_OPERANDS = 6


class Controls(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "scalars_on_device",  # tensors count as a device's, so the host reads no value
            "layout",  # but for the packed step's tables, at these two addresses
            "settings",
            "views_elsewhere",  # a tensor with a storage offset counts as another device's
            "failing_allocation",  # counted from 1
            "backwards",  # the order of blocks, and of warps
            "capturing",  # launches are kept for replay_graph, and not run
            "last_blocks_only",  # of a vast launch, run this many
            "dry",  # launches are only counted
            "launches",
            "argument_bytes",
            "waits",
            "allocations",
            "nanoseconds",  # while the device was current: planning and launching
            "instructions",  # summed over the threads
            "accesses",  # the loads and stores among them, of global memory
        )
    ]


library = ctypes.CDLL(str(build.build_library()))
library.operation_named.restype = ctypes.c_void_p
library.torchops_register_cuda_kernel.restype = ctypes.c_char_p
library.load_kernel.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 7]
_controls = Controls.in_dll(library, "controls")


def built_ptx():
    files = build.ptx_files()
    return files[os.environ.get(ARCHITECTURE) or [*files][-1]].read_text()


@functools.cache
def _operation(name):
    if not (found := library.operation_named(name.encode())):
        raise assembler.UnknownPtx(f"the instruction {name}")
    return found


def _row(instruction):
    name, operands, offset, guard, negated = instruction
    padding = [0] * (_OPERANDS - len(operands))
    return [_operation(name), offset, -1 if guard is None else guard, negated, *operands, *padding]


def load(ptx):
    """Its kernels take the place of those with the same names."""
    for kernel in assembler.kernels_of(ptx):
        code = np.array([*map(_row, kernel.code)], np.int64)
        constants = np.array([*kernel.constants], np.uint64)
        tables = (code.ctypes.data, len(code), constants.ctypes.data, len(constants))
        sizes = (len(kernel.registers), kernel.argument_bytes, kernel.shared_bytes)
        library.load_kernel(kernel.name.encode(), *tables, *sizes)


def serve_the_cpu():
    load(built_ptx())
    raiser = ctypes.c_void_p(_C.error_raiser())
    for op in [*COMPUTING_OPS, PACKED_OP]:
        assert library.torchops_register_cuda_kernel(op.encode(), raiser) is None


def pytest_configure():
    serve_the_cpu()


@contextlib.contextmanager
def controlled(**fields):
    """Set these controls, and count from 0."""
    try:
        for name, _ in Controls._fields_:
            setattr(_controls, name, fields.pop(name, 0))
        assert not fields
        yield _controls
    finally:
        ctypes.memset(ctypes.byref(_controls), 0, ctypes.sizeof(Controls))
