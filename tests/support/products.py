"""Fixes the dtype of Muon's matrix products, which otherwise follows the host's CPU.

It is float32 unless TORCHOPS_DS_TEST_PRODUCTS names another. GPUs keep their own.
"""

import os
from unittest import mock

import torch

from torchops_ds._rules.muon import orthogonal

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DEFAULT = getattr(torch, os.environ.get("TORCHOPS_DS_TEST_PRODUCTS", "float32"))

_NATIVE = {name: getattr(orthogonal, name) for name in ("fast_dtype", "_product", "_added")}


def _summed_in_float32(product):
    """A 16-bit product as hardware makes it. Few CPUs are fast at the real one."""

    def run(first, *others):
        if first.is_cuda or first.itemsize > 2:
            return product(first, *others)
        widened = (each.float() if torch.is_tensor(each) else each for each in others)
        return product(first.float(), *widened).to(first.dtype)

    return run


def products_in(dtype):
    """A context in which the products have that dtype; with None, the one that users get."""
    if dtype is None:
        return mock.patch.multiple(orthogonal, **_NATIVE)
    return mock.patch.multiple(
        orthogonal,
        fast_dtype=lambda device: _NATIVE["fast_dtype"](device) if device.type == "cuda" else dtype,
        _product=_summed_in_float32(_NATIVE["_product"]),
        _added=_summed_in_float32(_NATIVE["_added"]),
    )
