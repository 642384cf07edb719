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

from . import compat, optim, swap, zenflow
from ._optimizer_ops import register_optimizer_ops as _register_optimizer_ops
from .optim._skips import register_watch_op as _register_watch_op
from .optim._swapped_op import register_swapped_adam_op as _register_swapped_adam_op
from .swap._ops import register_swap_ops as _register_swap_ops

__all__ = ["compat", "optim", "swap", "zenflow"]
__version__ = "0.1.0"

_register_optimizer_ops()
_register_swap_ops()
_register_swapped_adam_op()
_register_watch_op()
