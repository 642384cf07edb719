"""Fused optimizers and tensor swapping as ops in `torch.ops.deepspeed`.

Importing this package registers every op.
"""

import importlib.util

import torch  # noqa: F401  (loads the libraries that _C links to)

if importlib.util.find_spec(f"{__name__}._C") is None:
    raise ImportError(
        f"{__path__[0]} is a source tree of torchops_ds that has not been built. Run `make build` "
        "in it, or start Python in another folder to use an installed copy."
    )

from . import compat, integrations, optim, swap, zenflow
from ._registration import register_ops as _register_ops

__all__ = ["compat", "integrations", "optim", "swap", "zenflow"]
__version__ = "0.1.0"

_register_ops()
