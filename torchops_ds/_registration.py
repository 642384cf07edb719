"""Gives each op its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import _C, _cuda, _library
from ._checks import refuse
from ._declarations import OPS, PACKED_OPS
from ._step import muon_op, opaque, skips
from .meta.optimizers import fake_kernel
from .meta.swap import FAKES
from .portable.kernels import portable_kernel
from .swap import _ops as swap_kernels


def _refuse_device(op: str, /, *arguments: Any, **options: Any) -> None:
    tensors = [each for value in arguments if isinstance(value, list) for each in value]
    got = {f"{tensor.layout} on {tensor.device}" for tensor in tensors}
    refuse(op, "tensors", "dense ones on a device with a native kernel", ", ".join(sorted(got)))


def _register_optimizer_ops() -> None:
    # The rollback waits for the device, to learn whether every value is finite. A replay of a
    # packed op would not read its tables again.
    uncapturable = ["adam_rollback", *PACKED_OPS]
    for op in _library.define([op.schema for op in OPS.values()], uncapturable):
        if not _library.has_kernel(op, "CPU"):
            _C.register_kernel(op, "CPU")
        if OPS[op].action == "check":  # it touches no element, so it needs no CUDA library
            _C.register_kernel(op, "CUDA")
        elif op not in PACKED_OPS or _cuda.kernels.register:
            _cuda.register_kernel(op)
        _library.register_fake(op, partial(fake_kernel, op))
        kernel = _refuse_device if op in PACKED_OPS else portable_kernel
        _library.register_on_every_device(op, partial(kernel, op))


def _register_host_op(schema: str, kernel: Callable[..., None], fake: Callable[..., Any]) -> str:
    """One whose work is Python's, which a CUDA graph could not repeat."""
    (op,) = _library.define([schema], uncapturable=[kernel.__name__])
    _library.register_fake(op, fake)
    _library.register_on_every_device(op, kernel)
    return op


def register_ops() -> None:
    _register_optimizer_ops()
    _library.define([muon_op.SCHEMA])
    _library.register_fake(muon_op.NAME, muon_op.fake)
    _library.register_on_every_device(muon_op.NAME, muon_op.kernel)
    for schema, fake in zip(_C.swap_schemas(), FAKES, strict=True):
        op = _register_host_op(schema, getattr(swap_kernels, fake.__name__), fake)
        # Torch's own handling of these bits would copy the whole tensor, and write the copy back.
        for key in ("Conjugate", "Negative"):
            _library.register(op, key, torch.library.fallthrough_kernel)
    _register_host_op(opaque.SCHEMA, opaque._opaque_step_, opaque.fake)
    _register_host_op(skips.SCHEMA, skips._watch_skips_, lambda *_: None)
