"""The checks of `fused_muon_`. It takes the arguments of its first pass, and more."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .. import _library
from .._rules.muon.iteration import Iteration
from .._rules.muon.stages import FIRST_PASS, rule_of
from . import arguments, optimizer_checks, reference
from .arguments import Arguments
from .cases import ENCODED, EVERYTHING, Case, all_cases, encoded_cases
from .check import Check, expect_error
from .sample import Sample

OPS = ["fused_muon_", "fused_muon_keyed_"]

# In units of lr. Products may be in bfloat16, and an update's elements are 10 times this or more.
_SLACK = 0.005

_SHAPES = [(12, 40), (40, 12), (12, 40), (16, 16), (6, 3, 2, 2), (1, 9), (9, 1)]
_OWN_CASES = {
    "wide, tall and square": Case(nesterov=True),
    "large enough for 16 bits": Case(shapes=[(128, 256), (160, 128)]),
    "stacks": Case(shapes=[(3, 12, 40), (2, 2, 9, 5), (7, 6), (0, 3, 4)], matrices="stacked"),
    "one step": Case(ns_steps=1),
    "no steps": Case(ns_steps=0),
    "six steps": Case(ns_steps=6),
    "other coefficients": Case(ns_coefficients=(1.5, -0.5, 0.0)),
    "coefficients for each step": Case(
        ns_steps=2, ns_coefficients=(3.0, -3.2, 1.2, 1.5, -0.5, 0.0)
    ),
    "bands of rows": Case(shapes=[(12, 40), (12, 3, 2, 2)], row_splits=(6, 2, 4)),
    "cautious decay": Case(cautious_decay=True, weight_decay=2.0),
    "NorMuon": Case(normuon_beta=0.7),
    "NorMuon in a skipped step": Case(normuon_beta=0.7, found_inf=1.0),
    **{
        f"NorMuon on bands, {matrices}": Case(
            shapes=[shape], matrices=matrices, row_splits=(8, 4), normuon_beta=0.7
        )
        for matrices, shape in {
            "stacked": (3, 12, 5),
            "transposed": (5, 12),
            "stacked_transposed": (3, 5, 12),
        }.items()
    },
    "a norm under eps": Case(eps=1000.0),
    **{name: Case(adjust_lr_fn=name) for name in ("match_rms_adamw", "spectral_unclamped")},
}


def _cases() -> Iterator[tuple[str, str, Case]]:
    encoded = ((topic, f"encoded: {name}", case) for topic, name, case in encoded_cases())
    for topic, name, case in (*all_cases(FIRST_PASS), *encoded):
        shapes = [(*shape, 3, 2)[:2] if len(shape) < 2 else shape for shape in case.shapes]
        if all(math.prod(shape) < 10_000 for shape in shapes):
            yield topic, name, dataclasses.replace(case, shapes=shapes)
    for name, case in _OWN_CASES.items():
        shapes = case.shapes if "shapes" in case.options() else _SHAPES  # type: ignore[assignment]
        yield "options", name, dataclasses.replace(case, shapes=shapes)


def _prepare(op: str, case: Case, device: torch.device) -> tuple[list[Sample], Arguments]:
    samples = optimizer_checks.samples_for(FIRST_PASS.name, case, device)
    given = arguments.for_case(FIRST_PASS.name, case, samples, device)
    is_encoded = case.codes or case.extra_bits or case.rounds_float16
    given["scales"] = next(iter(given["scales"].values()), None)
    given["stochastic_rounding"] = case.stochastic_rounding if is_encoded else None
    if op == "fused_muon_" and given["rounding_keys"] is not None:
        given["rounding_keys"] = [sample.rounding_key for sample in samples]
    del given["weight_codec"]
    options = (*Iteration._fields, "normuon_beta", "cautious_decay")
    given |= {name: getattr(case, name) for name in options}
    for variance in rule_of(given).states[1:]:
        for sample in samples:
            (array,) = variance.codecs[sample.dtypes.param].arrays
            shape = array.shape_beside(sample.before("param").shape)
            values = torch.linspace(0.01, 0.1, shape.numel(), dtype=array.dtype)
            sample.put("variance", values.view(shape))
        given["statistics"] = [sample.operands["variance"].tensor for sample in samples]
    return samples, given


def _check_step(op: str, case: Case, device: torch.device) -> None:
    samples, given = _prepare(op, case, device)
    _library.overload(op)(**given)
    for sample in samples:
        if not case.is_skipped():
            names = ["momentum_buffer", *(["variance"] if "statistics" in given else [])]
            states = [*sample.states(), *map(sample.before, names[1:])]
            result = reference.muon(sample.weight(), sample.grad(), states, 1, case)
            for name, state, slack in zip(names, result.states, (0.0, _SLACK), strict=False):
                sample.expect(name, state, slack)
            # An update that is nearly 0 may have either sign, and so decay or not.
            decay = (torch.as_tensor(result.margin) < _SLACK) * case.weight_decay * sample.weight()
            sample.expect_weight(result.param, (_SLACK + decay.abs().nan_to_num()) * case.lr)
            sample.expect_counted()
        sample.expect_rest_unchanged()


def _check_refusal(op: str, name: str, spoil: Any, device: torch.device) -> None:
    samples, given = _prepare(op, Case(shapes=[(5, 7)] * 3), device)
    given[name] = spoil(given[name])
    expect_error(lambda: _library.overload(op)(**given), ValueError, RuntimeError)
    for sample in samples:
        sample.expect_rest_unchanged()


def _opcheck(op: str, case: Case, device: torch.device) -> None:
    torch.library.opcheck(_library.overload(op), (), _prepare(op, case, device)[1])


def checks(op: str, device: torch.device, dtypes: set[torch.dtype]) -> Iterator[Check]:
    first_pass = FIRST_PASS.name
    for topic, name, case in _cases():
        is_wanted = op == "fused_muon_" or case.codes or case.stochastic_rounding
        if is_wanted and optimizer_checks.applies(first_pass, case) and case.all_dtypes() <= dtypes:
            yield Check(op, topic, name, partial(_check_step, op, case, device))
    faults = optimizer_checks.faults_of(first_pass, device) | {
        "100 steps": ("ns_steps", lambda _: 100),
        "two coefficients": ("ns_coefficients", lambda three: three[:2]),
        "a negative eps": ("eps", lambda eps: -eps),
        "an unknown kind of matrices": ("matrices", lambda _: "experts"),
        "bands that miss a row": ("row_splits", lambda _: [2, 2]),
        "an unknown adjustment": ("adjust_lr_fn", lambda _: "rms"),
    }
    for name, (carrier, spoil) in faults.items():
        if carrier in {*arguments.meanings(first_pass), *Iteration._fields}:
            yield Check(op, "errors", name, partial(_check_refusal, op, carrier, spoil, device))
    for richest in (EVERYTHING, ENCODED) if torch.bfloat16 in dtypes else (Case(),):
        case = dataclasses.replace(richest, shapes=[(5, 7), (3, 2, 2)], normuon_beta=0.7)
        name = "encoded: " * case.codes + "torch.library.opcheck"
        yield Check(op, "opcheck", name, partial(_opcheck, op, case, device))
