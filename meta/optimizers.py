"""The fake kernel of the optimizer ops."""

from typing import Any

import torch

from .._call import Call


def fake_kernel(op: str, /, *arguments: Any, **options: Any) -> torch.Tensor | None:
    call = Call(op, *arguments, **options)
    if call.op.action == "norm":
        return torch.empty((), dtype=call.sum_dtype, device=call.device)
    if call.op.action == "measure":
        return torch.empty(call.count, 2, dtype=call.sum_dtype, device=call.device)
    if call.op.rule is not None and call.op.rule.measure_op:
        return torch.empty(call.count, dtype=torch.float32, device=call.device)
    return call.no_result()
