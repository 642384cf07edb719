"""Gives each optimizer op its kernels."""

from functools import partial

from . import _C, _cuda, _library
from .meta.optimizers import fake_kernel
from .meta.steps import check_step
from .portable.kernels import portable_kernel


def register_optimizer_ops() -> None:
    # The rollback waits for the device, to learn whether every value is finite.
    for op in _library.define(_C.optimizer_schemas(), uncapturable=["adam_rollback"]):
        if not _library.has_kernel(op, "CPU"):
            _C.register_kernel(op, "CPU")
        _cuda.register_kernel(op)
        _library.register_fake(op, partial(fake_kernel, op))
        # The composite key serves MPS, XPU and whatever else has no kernel of its own.
        for key in ("PrivateUse1", "CompositeExplicitAutograd"):
            _library.register(op, key, partial(portable_kernel, op))
    (op,) = _library.define([_C.check_step_schema()])
    _library.register_fake(op, check_step)
    for key in ("CPU", "CUDA"):
        _C.register_kernel(op, key)
    _library.register_on_every_device(op, check_step)
