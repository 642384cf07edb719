"""Gives each op its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import _C, _cuda, _library
from ._declarations import OPS, PACKED_OP
from ._step import graph_ops, muon_op
from .meta.optimizers import fake_kernel
from .meta.swap import FAKES
from .portable.kernels import portable_kernel
from .swap import _ops as swap_kernels


def _register_optimizer_ops() -> None:
    # The rollback waits for the device, to learn whether every value is finite.
    for op in _library.define([op.schema for op in OPS.values()], ["adam_rollback"]):
        if not _library.has_kernel(op, "CPU"):
            _C.register_kernel(op, "CPU")
        if OPS[op].action == "check":  # it touches no element, so it needs no CUDA library
            _C.register_kernel(op, "CUDA")
        elif op != PACKED_OP or _cuda.kernels.register:
            _cuda.register_kernel(op)
        if op != PACKED_OP:
            _library.register_fake(op, partial(fake_kernel, op))
            _library.register_on_every_device(op, partial(portable_kernel, op))


def _register_host_op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> str:
    """One whose work is Python's, which a CUDA graph could not repeat."""
    (op,) = _library.define([schema], uncapturable=[kernel.__name__])
    _library.register_fake(op, fake)
    _library.register_on_every_device(op, kernel)
    return op


def register_ops() -> None:
    _register_optimizer_ops()
    for op in _library.define(muon_op.SCHEMAS):
        _library.register_fake(op, partial(muon_op.fake, op))
        _library.register_on_every_device(op, partial(muon_op.kernel, op))
    for schema, fake in zip(_C.swap_schemas(), FAKES, strict=True):
        op = _register_host_op(schema, getattr(swap_kernels, fake.__name__), fake)
        # Torch's own handling of these bits would copy the whole tensor, and write the copy back.
        for key in ("Conjugate", "Negative"):
            _library.register(op, key, torch.library.fallthrough_kernel)
    for host_op in graph_ops.OPS:
        _register_host_op(*host_op)
