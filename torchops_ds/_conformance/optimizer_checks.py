"""The checks of the optimizer ops."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from .._declarations import KERNELS
from . import arguments, expectations, reference
from .arguments import ENTRIES, FORMS
from .cases import ENCODED, EVERYTHING, Case, all_cases, encoded_cases
from .check import Check, Mismatch, expect_between, expect_error
from .sample import Sample, arithmetic_error

# A case that sets one of these options applies to the ops with an argument of that meaning.
_NEEDS = {
    **{i.name: i.name for rule in KERNELS.values() for i in rule.inputs if i.kind != "scalar"},
    **{name: name for name in ("maximize", "grad_scale", "found_inf")},
    "clipping": "max_grad_norm",
    "masters": "master_params",
    "stochastic_rounding": "rounding_keys",
    "copy_dtype": "copies",
}


def applies(op: str, case: Case) -> bool:
    if op == "adam_rollback":
        stored = {dtype for mix in case.dtypes for dtype in (mix.param, mix.state)}
        erases = case.nan_gradient or not (case.beta1 and case.beta2)
        if erases or not stored <= {torch.float32, torch.float64}:
            return False
    needed = {_NEEDS[option] for option in case.options() & _NEEDS.keys()}
    return needed <= arguments.meanings(op) and bool(case.shapes or arguments.takes_lists(op))


def samples_for(op: str, case: Case, device: torch.device) -> list[Sample]:
    own_counts, rule = "steps" in arguments.meanings(op), ENTRIES[op].rule
    return [
        Sample(case, index, case.step + index % 3 * own_counts, device, rule)
        for index in range(len(case.shapes))
    ]


def _calls(op: str, samples: list[Sample]) -> list[list[Sample]]:
    return [samples] if arguments.takes_lists(op) else [[sample] for sample in samples]


def _expect_result(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, samples: Sequence[Sample]
) -> None:
    device = samples[0].operands["grad"].tensor.device if samples else actual.device
    if (actual.dtype, actual.device) != (dtype, device):
        got = f"{actual.dtype} on {actual.device}"
        raise Mismatch(f"result: expected {dtype} on {device}, got {got}")
    # Sums of many terms, in any order.
    dtypes = (dtype, *(sample.dtypes.grad for sample in samples))
    error = 4 * max(map(arithmetic_error, dtypes)) * expected.abs().clamp(min=1)
    expect_between("result", actual, expected - error, expected + error)


def _check_step(op: str, case: Case, device: torch.device) -> None:
    skipped = case.is_skipped()
    rule, halfway = ENTRIES[op].rule, ENTRIES[op].action == "measure"
    idle = [0.0, 0.0] if halfway else 1.0
    for samples in _calls(op, samples_for(op, case, device)):
        given = arguments.for_case(op, case, samples, device)
        result = arguments.run(op, given)
        expected = [idle if skipped else expectations.expect_step(ENTRIES[op], s) for s in samples]
        for sample in samples:
            if "steps" in given and not (skipped or halfway):
                sample.expect_counted()
            sample.expect_rest_unchanged()
        if rule and rule.two_passes:
            values = torch.tensor(expected, dtype=torch.float64)
            dtype = arguments.norm_dtype(samples) if halfway else torch.float32
            _expect_result(result, values.reshape(-1, 2) if halfway else values, dtype, samples)


def _check_norm(op: str, case: Case, device: torch.device) -> None:
    samples = samples_for(op, case, device)
    result = arguments.run(op, arguments.for_case(op, case, samples, device))
    expected = torch.tensor(reference.norm(map(Sample.grad, samples)), dtype=torch.float64)
    _expect_result(result, expected, arguments.norm_dtype(samples), samples)
    for sample in samples:
        sample.expect_rest_unchanged()


def _check_rollback(op: str, case: Case, device: torch.device) -> None:
    for sample in samples_for(op, case, device):
        earlier = expectations.step_for_rollback(sample)
        arguments.run(op, arguments.for_case(op, case, [sample], device))
        sample.expect("param", earlier.param)
        for role, state in zip(sample.state_names, earlier.states, strict=True):
            stored = sample.expect(role, state)
            if sample.step == 1 and stored.any():
                raise Mismatch(f"{role}: expected zeros after undoing step 1, got other values")
        if (stored < 0).any():
            raise Mismatch("exp_avg_sq: expected no negative variance, got one")
        sample.expect_rest_unchanged()


Fault = tuple[str, Callable[[Any], Any]]
"""The meaning of the argument that carries a fault, and how it spoils it."""


def _last(spoil: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    """A kernel that checks as it goes would have stepped the earlier tensors by then."""
    return lambda x: [*x[:-1], spoil(x[-1])] if isinstance(x, list) else spoil(x)


def faults_of(op: str, device: torch.device) -> dict[str, Fault]:
    rule = ENTRIES[op].rule
    written = f"{rule.states[-1]}s" if rule and rule.states else "params"
    faults: dict[str, Fault] = {
        "a tensor that is too short": (written, _last(lambda x: x[:-1])),
        "an integer gradient": ("grads", _last(lambda x: x.to(torch.int32))),
        "step 0": ("step", lambda x: 0),
        "a negative lr": ("lr", lambda x: -x),
        "a beta of 1": ("beta1", lambda x: x / x),
    }
    if arguments.takes_lists(op):
        faults["lists of unequal length"] = (written, lambda x: [*x, x[-1].clone()])
        faults["a tensor written twice"] = (written, lambda x: [*x[:-1], x[0]])
    if device.type != "cpu":
        faults["a gradient on the CPU"] = ("grads", _last(lambda x: x.cpu()))
    if rule and rule.factored:
        faults["a statistic that is too short"] = ("statistics", _last(lambda x: x[:-1]))
        faults["a statistic in 16 bits"] = ("statistics", _last(lambda x: x.half()))
        faults["too few statistics"] = ("statistics", lambda x: x[:-1])
    if op == "adam_rollback":
        faults["a beta of 0"] = ("beta2", lambda x: 0.0)
        faults["an infinite gradient"] = ("grads", lambda x: x * math.inf)
        faults["a 16-bit moment"] = (written, lambda x: x.bfloat16())
    return faults


def _check_refusal(op: str, name: str, spoil: Callable[[Any], Any], device: torch.device) -> None:
    case = Case(shapes=[(33,)] * 3)
    samples = _calls(op, samples_for(op, case, device))[0]
    given = arguments.for_case(op, case, samples, device)
    given[name] = spoil(given[name])
    # TORCH_CHECK, which a vendor is likely to use, raises the second.
    expect_error(lambda: arguments.run(op, given), ValueError, RuntimeError)
    for sample in samples:
        sample.expect_rest_unchanged()


def _opcheck(op: str, case: Case, device: torch.device) -> None:
    samples = _calls(op, samples_for(op, case, device))[0]
    overload, keywords = arguments.call_of(op, arguments.for_case(op, case, samples, device))
    torch.library.opcheck(overload, (), keywords)


def checks(op: str, device: torch.device, dtypes: set[torch.dtype]) -> Iterator[Check]:
    """Those that need no dtype outside `dtypes`."""
    if op != "fused_step_":
        yield from checks_of(op, device, dtypes)
        return
    for form in FORMS:
        for check in checks_of(form, device, dtypes):
            yield check._replace(op=op, name=f"{form}: {check.name}")


def checks_of(op: str, device: torch.device, dtypes: set[torch.dtype]) -> Iterator[Check]:
    """`op` may be one of FORMS."""
    check = {"grad_norm": _check_norm, "adam_rollback": _check_rollback}.get(op, _check_step)
    cases = [*all_cases(ENTRIES[op].rule)]
    if is_a_form := op in FORMS:
        cases += [(topic, f"encoded: {name}", case) for topic, name, case in encoded_cases()]
    for topic, name, case in cases:
        if applies(op, case) and case.all_dtypes() <= dtypes:
            case = dataclasses.replace(case, rounds_float16=is_a_form)
            yield Check(op, topic, name, partial(check, op, case, device))
    carriers = {meaning: name for name, meaning in ENTRIES[op].meanings.items()}
    for name, (meaning, spoil) in faults_of(op, device).items():
        if carrier := carriers.get(meaning):
            yield Check(op, "errors", name, partial(_check_refusal, op, carrier, spoil, device))
    richest = ENCODED if is_a_form else EVERYTHING
    richest = richest if applies(op, richest) and torch.bfloat16 in dtypes else Case()
    case = dataclasses.replace(richest, shapes=[(5, 7), (3,)])
    yield Check(op, "opcheck", "torch.library.opcheck", partial(_opcheck, op, case, device))
