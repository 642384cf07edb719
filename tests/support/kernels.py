"""The one list of devices and kernels that tests run on.

TORCHOPS_DS_TEST_DEVICE=name runs them on that device alone, where a missing device is a failure.
"""

import contextlib
import os

import pytest
import torch

from benchmarks.launches import portable_kernels
from torchops_ds import _C
from torchops_ds._declarations import OPS

ONLY_DEVICE = os.environ.get("TORCHOPS_DS_TEST_DEVICE")
OPTIMIZER_OPS = [name for name, op in OPS.items() if op.rule or op.action == "norm"]
INSTRUCTION_SETS = _C.supported_instruction_sets()

_GPUS = ["cuda"] if torch.cuda.is_available() else []
DEVICES = [ONLY_DEVICE] if ONLY_DEVICE else ["cpu", *_GPUS]
BACK_ENDS = DEVICES if ONLY_DEVICE else [*DEVICES, "portable"]
EVERY_KERNEL = DEVICES if ONLY_DEVICE else [*INSTRUCTION_SETS, "portable", *_GPUS]


@contextlib.contextmanager
def using(kernel):
    """Run the ops on `kernel` (an instruction set, "portable" or a device); give its device."""
    if kernel in INSTRUCTION_SETS:
        before = _C.instruction_set()
        _C.use_instruction_set(kernel)
        try:
            yield torch.device("cpu")
        finally:
            _C.use_instruction_set(before)
    elif kernel == "portable":
        with portable_kernels("CPU"):
            yield torch.device("cpu")
    else:
        yield torch.empty(0, device=kernel).device


def kernel_fixture(kernels):
    @pytest.fixture(params=kernels)
    def fixture(request):
        with using(request.param) as device:
            yield device

    return fixture


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
