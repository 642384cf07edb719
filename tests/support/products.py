"""Fixes the dtype of Muon's matrix products, which otherwise follows the host's CPU.

It is float32 unless TORCHOPS_DS_TEST_PRODUCTS names another. GPUs keep their own.
"""

import os
from unittest import mock

import torch

from torchops_ds._rules.muon import products

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DEFAULT = getattr(torch, os.environ.get("TORCHOPS_DS_TEST_PRODUCTS", "float32"))

_NATIVE = {name: getattr(products, name) for name in ("fast_dtype", "_multiply_")}


def _emulated(flushes):
    """A 16-bit product as hardware makes it. Few CPUs are fast at the real one."""

    def flushed(x):
        return x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0) if flushes else x

    def multiply(out, left, right, beta, alpha):
        if left.is_cuda or left.is_meta or left.itemsize > 2:
            return _NATIVE["_multiply_"](out, left, right, beta, alpha)
        widened = (flushed(x).float() for x in (out, left, right))
        return out.copy_(flushed(_NATIVE["_multiply_"](*widened, beta, alpha).to(out.dtype)))

    return multiply


def products_in(dtype, flushes_subnormals=False):
    """A context in which the products have that dtype; with None, the one that users get."""
    if dtype is None:
        return mock.patch.multiple(products, **_NATIVE)
    return mock.patch.multiple(
        products,
        fast_dtype=lambda on: _NATIVE["fast_dtype"](on) if on.type in products.GPUS else dtype,
        _multiply_=_emulated(flushes_subnormals),
    )
