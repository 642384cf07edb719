"""DeepSpeed's op modules on top of this package, and `install`, which makes DeepSpeed use them."""

from . import (
    async_io,
    cpu_adagrad,
    cpu_adam,
    cpu_lion,
    fused_adam,
    fused_lamb,
    fused_lion,
    pin_memory,
)
from ._install import install

__all__ = [
    "async_io",
    "cpu_adagrad",
    "cpu_adam",
    "cpu_lion",
    "fused_adam",
    "fused_lamb",
    "fused_lion",
    "install",
    "pin_memory",
]
