"""The fake kernel of the optimizer ops."""

from typing import Any

import torch

from .._call import Call


def fake_kernel(op: str, /, *arguments: Any, **options: Any) -> torch.Tensor | None:
    return Call(op, *arguments, **options).empty_result()
