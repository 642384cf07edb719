"""All checks for a device."""

import torch

from .._checks import FLOAT_DTYPES
from .._declarations import COMPUTING_OPS
from . import conversion_checks, muon_checks, optimizer_checks, swap_checks
from .check import Check

OPS = [*COMPUTING_OPS, *muon_checks.OPS, *swap_checks.OPS]


def supported_dtypes(device: torch.device) -> set[torch.dtype]:
    """Torch has no way to ask a device, other than to try."""
    supported = {torch.float32}
    for dtype in FLOAT_DTYPES:
        try:
            torch.zeros(1, dtype=dtype).to(device)
        except (TypeError, RuntimeError):
            continue
        supported.add(dtype)
    return supported


def checks(op: str, device: torch.device, dtypes: set[torch.dtype]) -> list[Check]:
    modules = conversion_checks, muon_checks, swap_checks
    module = next((each for each in modules if op in each.OPS), optimizer_checks)
    return list(module.checks(op, device, dtypes))
