"""What an op must have done to a sample."""

import math
from typing import Any

from .._declarations import Kernel, Op
from . import reference
from .reference import Result
from .sample import Sample, arithmetic_error

# The norms of a whole tensor are not those of the shard that a second half sees.
_OTHER_SHARDS = (4.0, 1.5)


def whole_norms(rule: Kernel, sample: Sample) -> list[float]:
    if rule.factored:
        norms = [reference.norm([x]) for x in (sample.weight(), _direction_by_factors(sample))]
    else:
        measure = getattr(reference, f"{rule.name}_norms")
        norms = measure(sample.weight(), sample.states(), sample.case)
    return [norm * factor for norm, factor in zip(norms, _OTHER_SHARDS, strict=True)]


def _eps1(sample: Sample) -> float:
    dtype = sample.operands[sample.statistic_names[0]].before.dtype
    return reference.adafactor_eps1(sample.case, dtype)


def _direction_by_factors(sample: Sample) -> Any:
    """The halves of a sharded step are given factors in place of the statistics."""
    factor: Any = math.prod(map(sample.before, sample.statistic_names))
    return reference.adafactor_direction(sample.grad(), factor**-2, sample.case, _eps1(sample))


def _expect_factored_step(op: Op, sample: Sample) -> Any:
    assert op.rule is not None
    case, weight, names = sample.case, sample.weight(), sample.statistic_names
    if op.action == "step":
        statistics, variance = reference.adafactor_statistics(
            sample.grad(), [*map(sample.before, names)], sample.step, case, _eps1(sample)
        )
        for name, statistic in zip(names, statistics, strict=True):
            sample.expect(name, statistic)
        direction = reference.adafactor_direction(sample.grad(), variance, case, _eps1(sample))
    else:
        direction = _direction_by_factors(sample)
    norms = [reference.norm([weight]), reference.norm([direction])]
    if op.action == "measure":
        return [norm**2 for norm in norms]
    norms = whole_norms(op.rule, sample) if op.action == "finish" else norms
    result = reference.adafactor(weight, direction, sample.states(), sample.step, case, norms)
    for name, state in zip(op.rule.states, result.states, strict=True):
        sample.expect(name, state)
    sample.expect_weight(result.param)
    return result.report


def expect_step(op: Op, sample: Sample) -> Any:
    """Returns what the op must give for the sample, if it gives anything."""
    rule, case, weight, states = op.rule, sample.case, sample.weight(), sample.states()
    assert rule is not None
    if rule.factored:
        return _expect_factored_step(op, sample)
    if rule.only_measures:
        total, terms = reference.prodigy_sums(weight, sample.grad(), states, case)
        return [terms.sum().item(), sample.expect("s", total).abs().sum().item()]
    if op.action != "finish":
        result = getattr(reference, rule.name)(weight, sample.grad(), states, sample.step, case)
        states = [*map(sample.expect, rule.states, result.states)]
    if rule.two_passes:  # the second pass takes the states as stored, so that shards agree
        norms = getattr(reference, f"{rule.name}_norms")(weight, states, case)
        if op.action == "measure":
            return [norm**2 for norm in norms]
        if op.action == "finish":
            norms = whole_norms(rule, sample)
        else:
            states = sample.states_now()  # codes have a limited range, which the norms do not see
        result = getattr(reference, f"{rule.name}_finish")(weight, states, sample.step, case, norms)
    close = result.margin < arithmetic_error(sample.dtypes.param)
    sample.expect_weight(result.param, slack=2 * case.lr * close)
    return result.report


def step_for_rollback(sample: Sample) -> Result:
    """Replace the sample's tensors by their values one step later; return the earlier ones."""
    earlier, case = Result(sample.weight(), sample.states()), sample.case
    result = reference.adam(earlier.param, sample.grad(), earlier.states, sample.step, case)
    sample.put("param", result.param.to(sample.dtypes.param), case.param_layout)
    for name, state in zip(sample.state_names, result.states, strict=True):
        sample.put(name, state.to(sample.dtypes.state), case.state_layout)
    return earlier
