"""The arguments of an optimizer op for a case, found by what each of them means."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _library
from .._declarations import LIST_OPS, LIST_STEP, OPS
from . import expectations
from .cases import Case
from .sample import Sample

Arguments = dict[str, Any]


def norm_dtype(samples: Sequence[Sample]) -> torch.dtype:
    dtypes = (sample.dtypes.grad for sample in samples)
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def meanings(op: str) -> set[str]:
    return {meaning.removeprefix("!") for meaning in OPS[op].meanings.values()}


def takes_lists(op: str) -> bool:
    return "grads" in OPS[op].meanings


def for_case(op: str, case: Case, samples: Sequence[Sample], device: torch.device) -> Arguments:
    rule, by_name = OPS[op].rule, OPS[op].meanings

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
    if case.encoded and rule:
        scales = [each(f"{name} scales") for name in rule.states]
        given["scales"] = [tensor for some in scales for tensor in some] if case.codes else None
        given["stochastic_rounding"] = case.stochastic_rounding
    return given


def call_of(op: str, given: Arguments) -> tuple[Any, Arguments]:
    """The overload and its keywords. Arguments that name their encoding go to `_list_step_`."""
    if "scales" not in given or op not in LIST_OPS:
        return _library.overload(op), given
    rule, rest = OPS[op].rule, dict(given)
    assert rule is not None
    return _library.overload(LIST_STEP), {
        "op": LIST_OPS.index(op),
        "states": [tensor for name in rule.states for tensor in rest.pop(f"{name}s")],
        "scalars": [rest.pop(each.name) for each in rule.inputs if each.kind == "scalar"],
        "numbers": [float(rest.pop(each.name)) for each in rule.inputs if each.kind != "scalar"],
        **rest,
    }


def run(op: str, given: Arguments) -> Any:
    overload, keywords = call_of(op, given)
    return overload(**keywords)
