"""A pytest plugin that replaces the CPU kernels by the walk."""

import contextlib
import ctypes
import os

from tests.support.kernels import OPTIMIZER_OPS
from torchops_ds import _C

from .build import LIBRARY


class Controls(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int)
        for name in (
            "planted",  # which of build.MISTAKES is awake, counted from 1
            "scalars_on_device",  # tensors count as a device's, so the host reads no value
            "backwards",  # the order of blocks, and of threads
            "capturing",  # launches are kept for replay_graph, and not run
            "last_blocks_only",  # of each launch, run this many
            "failing_allocation",  # counted from 1
            "views_elsewhere",  # a tensor with a storage offset counts as another device's
            "launches",
            "waits",
            "allocations",
        )
    ]


library = ctypes.CDLL(str(LIBRARY))
_controls = Controls.in_dll(library, "controls")


def pytest_configure():
    del os.environ["LD_PRELOAD"]  # compilers and other children are better off without
    register = library.torchops_register_cuda_kernel
    register.restype = ctypes.c_char_p
    for op in OPTIMIZER_OPS:
        assert register(op.encode(), ctypes.c_void_p(_C.error_raiser())) is None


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
