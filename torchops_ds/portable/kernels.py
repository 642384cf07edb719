"""The portable kernel of the optimizer ops."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._checks import NARROW_DTYPES
from .._codecs import LOW_BITS_BY_NAME, MASTER, Floats, random_bits
from .._operands import Format, from_lists
from .._state.specs import specs_of
from . import conversions, factors, rules
from .fusion import Eager, aligned_scalars, runner_for
from .scalars import Scalars
from .values import Values

_STATISTIC = Floats("statistic", torch.float32, shape=tuple)


def _stack(call: Call, rows: list[Tensor], dtype: torch.dtype, *shape: int) -> Tensor:
    if not rows:
        return torch.empty(0, *shape, dtype=dtype, device=call.device)
    return torch.stack([row.to(dtype) for row in rows])


def _grad_norm(call: Call, scalars: Scalars) -> Tensor:
    runner, dtype = runner_for(call, scalars), call.sum_dtype
    squares = [each for grad in call.tensors("grads") for each in runner.square_sums(grad)]
    return (_stack(call, squares, dtype).sum().sqrt() * scalars.grad_factor).to(dtype)


def _format_of(call: Call, param: Tensor) -> Format:
    assert call.rule is not None
    given, specs = call.values, specs_of(call.rule)
    pairs = zip(specs, given.get("codecs") or ["floats"] * len(specs), strict=True)
    states = [spec.codecs[torch.float32 if x == "floats" else torch.int8] for spec, x in pairs]
    statistics = [_STATISTIC] * (call.rule.factored * (2 if param.dim() >= 2 else 1))
    low_bits = LOW_BITS_BY_NAME.get(given.get("weight_codec", ""))
    stochastic: Sequence[torch.dtype] = NARROW_DTYPES if given.get("stochastic_rounding") else ()
    if call.op.rule:  # a rule's own op says it by its lists, and leaves float16 out
        low_bits = MASTER if given.get("master_params") else None
        stochastic = (torch.bfloat16,) if given.get("rounding_keys") else ()
    return Format([*statistics, *states], low_bits if param.itemsize == 2 else None, stochastic)


def _starts(call: Call, runner: Eager, counts: Tensor) -> Sequence[random_bits.Start | None]:
    if (keys := call.values.get("rounding_keys")) is None:
        return [None] * call.count
    is_there = isinstance(keys, Tensor) and keys.device == call.device
    table = keys if is_there else runner.integers(keys if type(keys) is list else keys.tolist())
    both = random_bits.start_of(table.view(-1), counts)
    return list(zip(*map(aligned_scalars, both), strict=True))


def _run_rule(call: Call, s: Scalars, runner: Eager, every: Iterable[Values]) -> Tensor | None:
    rule = call.rule
    assert rule is not None
    update: Any = None if rule.only_measures else getattr(rules, rule.name)
    given_sums = call.values.get("squared_norms")
    if not rule.two_passes:
        for t in every:  # the rollback looks at every element first
            update(t, s) if rule.name == "adam_rollback" else runner.each_piece(update, t)
        return call.empty_result()

    def sums_of(t: Values) -> Tensor:
        if given_sums is not None:
            return given_sums[t.operands.number]
        of_pieces = runner.each_piece(getattr(rules, f"{rule.name.removesuffix('_sums')}_sums"), t)
        return functools.reduce(torch.add, of_pieces)

    if call.values.get("norms_only"):
        return s.unless_skipped(_stack(call, [*map(sums_of, every)], call.sum_dtype, 2), 0.0)
    if rule.factored and given_sums is None:
        every = map(factors.with_factors, every)
    reports = [runner.each_piece(update, t, sums_of(t))[0] for t in every]
    return s.unless_skipped(_stack(call, reports, torch.float32), 1.0)


@torch.no_grad()
def portable_kernel(op: str, /, *arguments: Any, **options: Any) -> Tensor | None:
    call = Call(op, *arguments, **options)
    if call.op.action == "check" or (call.op.action != "norm" and not call.count):
        return call.empty_result()  # with no device named, the scalars would come to the host
    scalars = Scalars(call.values, call.device, call.sum_dtype)
    if call.op.action == "norm":
        return _grad_norm(call, scalars)
    runner = runner_for(call, scalars)
    counts, starts = [scalars.step] * call.count, [None] * call.count
    if steps := [step.view(()) for step in call.tensors("steps")]:
        new = random_bits.next_count(old := torch.stack(steps))
        counts, starts = aligned_scalars(new), _starts(call, runner, new)  # type: ignore[assignment]
    if call.rule is None:
        conversions.run(call, scalars, runner, starts)
        return None
    members = from_lists(call.tensors, functools.partial(_format_of, call))
    every = (Values(each, scalars, starts[each.number], counts[each.number]) for each in members)
    result = _run_rule(call, scalars, runner, every)
    for copy in (copy for copy in call.tensors("copies") if copy.numel()):
        copy.copy_(call.tensors("params")[0])
    if steps and not call.values.get("norms_only"):
        torch._foreach_copy_(steps, scalars.unless_skipped(new, old).unbind())
    return result
