"""The portable kernel of the optimizer ops."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._state import random_bits
from . import factors, rules
from .fusion import Eager, aligned_scalars, runner_for
from .operands import Operands, Settings, operands_of


def _stack(call: Call, rows: list[Tensor], dtype: torch.dtype, *shape: int) -> Tensor:
    if not rows:
        return torch.empty(0, *shape, dtype=dtype, device=call.device)
    return torch.stack([row.to(dtype) for row in rows])


def _grad_norm(call: Call, settings: Settings) -> Tensor:
    runner, dtype = runner_for(call, settings), call.sum_dtype
    squares = [each for grad in call.tensors("grads") for each in runner.square_sums(grad)]
    return (_stack(call, squares, dtype).sum().sqrt() * settings.grad_factor).to(dtype)


def _run_rule(call: Call, s: Settings, runner: Eager, operands: Iterable[Operands]) -> Any:
    rule, action = call.op.rule, call.op.action
    assert rule is not None
    update = getattr(rules, rule.name)
    if rule.measure_op is None:
        for t in operands:
            # A kernel with no list op, such as the rollback, may look at every element first.
            runner.each_piece(update, t) if rule.op else update(t, s)
        return call.no_result()

    def sums_of(index: int, t: Operands) -> Tensor:
        if action == "finish":
            return call.values["squared_norms"][index]
        of_pieces = runner.each_piece(getattr(rules, f"{rule.name}_sums"), t)
        return functools.reduce(torch.add, of_pieces)

    if rule.factored and action == "step":
        operands = map(factors.with_factors, operands)
    if action == "measure":
        sums = [sums_of(*item) for item in enumerate(operands)]
        return s.unless_skipped(_stack(call, sums, call.sum_dtype, 2), 0.0)
    reports = [runner.each_piece(update, t, sums_of(i, t))[0] for i, t in enumerate(operands)]
    return s.unless_skipped(_stack(call, reports, torch.float32), 1.0)


@torch.no_grad()
def portable_kernel(op: str, /, *arguments: Any, **options: Any) -> Tensor | None:
    call = Call(op, *arguments, **options)
    rule, action = call.op.rule, call.op.action
    if rule and not rule.measure_op and not call.count:
        return call.no_result()  # with no device named, the scalars would be brought to the host
    settings = Settings(call.values, call.device, call.sum_dtype)
    if rule is None:
        return _grad_norm(call, settings) if action == "norm" else None
    runner, counts = runner_for(call, settings), [settings.step] * call.count
    if steps := [step.view(()) for step in call.tensors("steps")]:
        new = random_bits.next_count(old := torch.stack(steps))
        counts = aligned_scalars(new)
    keys = call.values.get("rounding_keys") or []
    streams = runner.streams(keys, counts[: len(keys)])
    result = _run_rule(call, settings, runner, operands_of(call, settings, counts, streams))
    if steps and action != "measure":
        torch._foreach_copy_(steps, settings.unless_skipped(new, old).unbind())
    return result
