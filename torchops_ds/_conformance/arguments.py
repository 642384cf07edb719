"""The arguments of an optimizer op for a case, found by what each of them means."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _library
from .._checks import NARROW_DTYPES
from .._declarations import KERNELS, OPS, Kernel, Op
from . import expectations
from .cases import Case
from .sample import Sample

Arguments = dict[str, Any]


def _forms_of(rule: Kernel) -> Iterator[Op]:
    names = ["params", "grads", *(f"{state}s" for state in rule.states), "steps"]
    names += ["statistics"] * rule.factored + [each.name for each in rule.inputs]
    names += ["maximize", "grad_scale", "found_inf", "grad_norm", "max_grad_norm"]
    names += ["master_params", "rounding_keys"]
    actions = ["step", "measure", "finish"] if rule.two_passes else ["step"]
    for action in ["measure"] if rule.only_measures else actions:
        meanings = {name: name for name in names + ["squared_norms"] * (action == "finish")}
        yield Op(f"{rule.name}, {action}".removesuffix(", step"), "", rule, action, meanings)


FORMS = {
    x.name: x for rule in KERNELS.values() for x in _forms_of(rule) if x.name != "adam_rollback"
}
"""What `fused_step_` does with each rule, described as if that had an op of its own."""
FORMS["lamb, whole"] = FORMS.pop("lamb")._replace(name="lamb, whole")  # an op has the plain name
ENTRIES = {**OPS, **FORMS}


def norm_dtype(samples: Sequence[Sample]) -> torch.dtype:
    dtypes = (sample.dtypes.grad for sample in samples)
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def meanings(op: str) -> set[str]:
    return {meaning.removeprefix("!") for meaning in ENTRIES[op].meanings.values()}


def takes_lists(op: str) -> bool:
    return "grads" in ENTRIES[op].meanings


def for_case(op: str, case: Case, samples: Sequence[Sample], device: torch.device) -> Arguments:
    rule, by_name = ENTRIES[op].rule, ENTRIES[op].meanings

    def each(role: str) -> Any:
        tensors = [sample.operands[role].tensor for sample in samples if role in sample.operands]
        return tensors if takes_lists(op) else next(iter(tensors), torch.empty(0))

    def scalar(value: float | None, dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
        if value is None:
            return None
        if case.scalars_on_device:
            return torch.tensor(value, dtype=dtype).to(device)
        return torch.tensor(value, dtype=torch.float64 if dtype.is_floating_point else dtype)

    # Our own ops take as tensors what DeepSpeed's take as numbers.
    number: Any = float if "step" in by_name else scalar
    flag = int(case.found_inf or 0), torch.int32
    grad_norm, max_grad_norm = case.clipping or (None, 0.0)
    draws = case.stochastic_rounding or case.codes or case.extra_bits
    values: Arguments = {
        "chunk_size": 2048 * 32,
        "step": case.step,
        "maximize": case.maximize,
        "grad_scale": (case.grad_scale or 1.0) if "step" in by_name else scalar(case.grad_scale),
        "found_inf": scalar(*flag) if "noop_flag" in by_name else scalar(case.found_inf),
        "grad_norm": scalar(grad_norm),
        "max_grad_norm": max_grad_norm,
        "master_params": each("master")
        if case.masters
        else each("extra")
        if case.extra_bits
        else None,
        "rounding_keys": [s.rounding_key for s in samples] if draws else None,
        "copies": each("p_copy"),
        "statistics": [s.operands[name].tensor for s in samples for name in s.statistic_names],
    }
    for role in ("param", "grad", "step", *(rule.states if rule else ())):
        values[f"{role}s"] = each(role)
    for declared in rule.inputs if rule else ():
        value = getattr(case, declared.name)
        values[declared.name] = number(value) if declared.kind == "scalar" else value
        values[f"!{declared.name}"] = int(not value)
    if rule and "squared_norms" in by_name:
        norms = [expectations.whole_norms(rule, sample) for sample in samples]
        squares = torch.tensor(norms, dtype=torch.float64).reshape(-1, 2).square()
        values["squared_norms"] = squares.to(norm_dtype(samples)).to(device)
    given = {name: values[meaning] for name, meaning in by_name.items()}
    if op in FORMS and rule:
        given["scales"] = {
            name: each(f"{name} scales") for name in rule.states if case.is_code(rule, name)
        }
        given["weight_codec"] = (
            "master"
            if case.masters
            else f"extra_{case.extra_bits}_bits"
            if case.extra_bits
            else None
        )
        given["stochastic_rounding"] = case.stochastic_rounding
        if draws:
            keys = torch.tensor(given["rounding_keys"], dtype=torch.int64)
            given["rounding_keys"] = keys.to(device) if case.scalars_on_device else keys
    return given


def call_of(op: str, given: Arguments) -> tuple[Any, Arguments]:
    """The overload and its keywords. For one of FORMS, the lists become `fused_step_`'s one."""
    if op not in FORMS:
        return _library.overload(op), given
    state: list[torch.Tensor] = []
    rule, rest = FORMS[op].rule, dict(given)
    assert rule is not None
    scales, has_masters = rest.pop("scales", {}), bool(rest.get("master_params"))
    lists = {
        name: iter(rest.pop(name, None) or ())
        for name in ("statistics", "master_params", *(f"{x}s" for x in rule.states))
    }
    for index, param in enumerate(rest["params"]):
        state += itertools.islice(lists["statistics"], 2 if param.dim() >= 2 else 1)
        for name in rule.states:
            state += [*itertools.islice(lists[f"{name}s"], 1), *scales.get(name, [])[index:][:1]]
        state += itertools.islice(lists["master_params"], int(param.dtype in NARROW_DTYPES))
    rest.setdefault("weight_codec", "master" if has_masters else None)
    if isinstance(rest.get("rounding_keys"), list):
        rest.update(rounding_keys=torch.tensor(rest["rounding_keys"]), stochastic_rounding=True)
    return _library.overload("fused_step_"), {
        "rule": rule.name,
        "state": state + [tensor for left_over in lists.values() for tensor in left_over],
        "hyperparameters": [rest.pop(each.name) for each in rule.inputs if each.kind == "scalar"],
        "options": [float(rest.pop(each.name)) for each in rule.inputs if each.kind != "scalar"],
        "codecs": [
            codec if x in scales else "floats"
            for x, codec in zip(rule.states, rule.codecs, strict=True)
        ],
        "norms_only": FORMS[op].action == "measure",
        **rest,
    }


def run(op: str, given: Arguments) -> Any:
    overload, keywords = call_of(op, given)
    return overload(**keywords)
