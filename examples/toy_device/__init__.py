"""Importing this package adds the devices "toy:0" and "toy:1". See docs/devices.md.

Like many accelerators it has no float64, until `torch.ops.toy.allow_float64(True)`; torch prints
tensors in float64, so print `tensor.cpu()`.
`torch.ops.toy.transfers()` counts the times that data crossed between it and the host, and
`torch.accelerator.max_memory_allocated()` gives its peak. After
`torch.ops.toy.finish_copies_late(True)`, a non-blocking copy is made only once something waits.
Its process groups, of the back end "toyccl", refuse CPU tensors as NCCL's do.
"""

import torch

from . import collectives, runtime
from ._compile import load

load("device.cpp")
torch.utils.rename_privateuse1_backend("toy")
torch._register_device_module("toy", runtime)
collectives.register()
