"""The portable kernel of the optimizer ops."""

from typing import Any

import torch

from .._call import Call
from . import factors, rules
from .operands import Operands, Settings, operands_of, runs_of


def _stack(call: Call, rows: list[torch.Tensor], dtype: torch.dtype, *shape: int) -> torch.Tensor:
    if not rows:
        return torch.empty(0, *shape, dtype=dtype, device=call.device)
    return torch.stack([row.to(dtype) for row in rows])


def _grad_norm(call: Call, settings: Settings) -> torch.Tensor:
    dtype, shrink = call.sum_dtype, settings.grad_shrink
    # Not vector_norm: it adds one by one on some devices, and loses digits on large tensors.
    runs = (run for grad in call.tensors("grads") for run in runs_of(grad))
    squares = [(run.to(dtype) * shrink).square().sum() for run in runs]
    return (_stack(call, squares, dtype).sum().sqrt() * settings.grad_factor).to(dtype)


@torch.no_grad()
def portable_kernel(op: str, /, *arguments: Any, **options: Any) -> torch.Tensor | None:
    call = Call(op, *arguments, **options)
    rule, action = call.op.rule, call.op.action
    if rule and not rule.measure_op and not call.count:
        return call.no_result()  # with no device named, the scalars would be brought to the host
    settings = Settings(call.values, call.device, call.sum_dtype)
    if rule is None:
        return _grad_norm(call, settings) if action == "norm" else None
    update = getattr(rules, rule.name)
    if rule.measure_op is None:
        for tensors in operands_of(call, settings):
            # A kernel with no list op, such as the rollback, may look at every element first.
            for run in tensors.in_runs() if rule.op else [tensors]:
                update(run, settings)
        return call.no_result()

    def sums_of(index: int, tensors: Operands) -> torch.Tensor:
        if action == "finish":
            return call.values["squared_norms"][index]
        return settings.unless_skipped(getattr(rules, f"{rule.name}_sums")(tensors, settings), 0.0)

    operands = operands_of(call, settings)
    if rule.factored and action == "step":
        operands = map(factors.with_factors, operands)
    each = enumerate(operands)
    if action == "measure":
        return _stack(call, [sums_of(*item) for item in each], call.sum_dtype, 2)
    reports = [update(tensors, settings, sums_of(index, tensors)) for index, tensors in each]
    return _stack(call, [settings.unless_skipped(r, 1.0) for r in reports], torch.float32)
