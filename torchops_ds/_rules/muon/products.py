"""Batched matrix products in the dtype that a device is fast in.

Each is given its `out`, which keeps autocast away from it.

Note [Units in float16]
An element of a large matrix whose norm is 1 is near float16's subnormals, which some cards flush to
0. So in that dtype every matrix is held as 32 times its value, and each product divides by 32 once.
A larger unit could overflow, where a library keeps partial sums in float16.
"""

import torch
from torch import Tensor

from ... import _C

GPUS = ("cuda", "xpu", "mps", "meta")
"""Meta tensors are among them, so that a GPU's work can be counted without one."""

_MOST_PANELS, _NARROWEST_PANEL = 4, 128


def fast_dtype(device: torch.device) -> torch.dtype:
    """No value here leaves float16's range, and it has three more bits than bfloat16."""
    if device.type == "cpu":
        is_fast = _C.instruction_set() == "avx512_bf16" and torch.backends.mkldnn.is_available()
        return torch.bfloat16 if is_fast else torch.float32
    return torch.float16 if device.type in GPUS else torch.float32


def unit(dtype: torch.dtype) -> float:
    """What stands for 1. See Note [Units in float16]."""
    return 32.0 if dtype == torch.float16 else 1.0


def _multiply_(out: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    """`out = alpha * left @ right + beta * out`. With a `beta` of 0 it does not read `out`."""
    if len(out) == 1:  # a CPU's batched product would copy each strided operand
        torch.addmm(out[0], left[0], right[0], beta=beta, alpha=alpha, out=out[0])
        return out
    return torch.baddbmm(out, left, right, beta=beta, alpha=alpha, out=out)


def product(left: Tensor, right: Tensor, term: Tensor | None = None, beta: float = 0) -> Tensor:
    """`left @ right + beta * term`."""
    out = left.new_empty(*left.shape[:2], right.size(2)) if term is None else term.clone()
    return _multiply_(out, left, right, beta, 1 / unit(left.dtype))


def symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """`alpha * left @ right + beta * left`, which must be symmetric.

    A CPU computes the upper triangle, in panels of rows, and mirrors it. Otherwise rounding leaves
    the result slightly asymmetric, so no caller may take its transpose for it.
    """
    size, alpha = left.size(1), alpha / unit(left.dtype)
    out = left.clone() if beta else left.new_empty(len(left), size, size)
    width = max(-(-size // (_MOST_PANELS * 32)) * 32, _NARROWEST_PANEL)
    if not left.is_cpu or size < 3 * width:
        return _multiply_(out, left, right, beta, alpha)
    for first in range(0, size, width):
        rows = slice(first, first + width)
        panel = _multiply_(out[:, rows, first:], left[:, rows], right[:, :, first:], beta, alpha)
        out[:, first + width :, rows] = panel[:, :, width:].mT
    return out
