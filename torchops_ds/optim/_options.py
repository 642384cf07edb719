"""The options in `param_groups`: which values they take, and what follows from them."""

from collections.abc import Sequence
from typing import Any

import torch

from ..meta import checks
from ..meta.call import FLOAT_DTYPES, NARROW_DTYPES
from ..meta.checks import dtype_text, refuse
from . import _shards
from ._values import Group, named_dtype, plain

FORMAT_VERSION = 1

_SWITCHES = (
    *("bias_correction", "eps_inside_sqrt", "set_grad_none"),
    *("maximize", "master_weights", "stochastic_rounding"),
)


def max_grad_norm(group: Group) -> float:
    """0 if clipping is off."""
    return group["max_grad_norm"] or 0.0


def has_master(param: torch.Tensor, group: Group) -> bool:
    return group["master_weights"] and param.dtype in NARROW_DTYPES


def moment_dtype(param: torch.Tensor, group: Group) -> torch.dtype:
    if group["state_dtype"] is not None:
        return named_dtype(group["state_dtype"])
    # A float16 variance underflows, and the step then explodes.
    wide = param.dtype == torch.float16 or has_master(param, group)
    return torch.float32 if wide else param.dtype


def check_number(owner: str, name: str, value: Any, valid: checks.Range) -> None:
    if type(value) is not float:
        value = plain(value)
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or not value.is_floating_point():
            got = f"{dtype_text(value.dtype)} of shape {checks.shape_text(value.shape)}"
            refuse(owner, name, "a number or a one-element float tensor", got)
        if value.is_cpu:  # any other value would have to be waited for
            checks.checked(owner, name, value.item(), valid)
    elif isinstance(value, float | int):
        checks.checked(owner, name, float(value), valid)
    else:
        refuse(owner, name, valid.text, repr(value))


def _scheduled(group: Group) -> list[tuple[str, Any, checks.Range]]:
    betas = group["betas"]
    found = [("betas[0]", betas[0], checks.BETA), ("betas[1]", betas[1], checks.BETA)]
    found.append(("lr", group["lr"], checks.RATE))
    names = [name for name in ("eps", "weight_decay") if name in group]
    return found + [(name, group[name], checks.NON_NEGATIVE) for name in names]


def guard_hyperparameters(owner: str, group: Group) -> None:
    """Dynamo turns these comparisons into guards, which leave the numbers free to change."""
    for name, value, valid in _scheduled(group):
        # It takes `value < inf` for granted.
        if isinstance(value, (int, float)) and not (valid.holds(value) and value < 1e300):
            refuse(owner, name, valid.text, "another")


def switch(owner: str, name: str, value: Any) -> bool:
    """Not any true value: torch's classes take their betas and decay where ours take switches."""
    if plain(value) not in (True, False):
        refuse(owner, name, "True or False", repr(value))
    return bool(value)


def check_torchs_keywords(owner: str, **keywords: Any) -> None:
    """They choose among torch's implementations. We have one, and it has no derivative."""
    for name, value in keywords.items():
        if value is not None and switch(owner, name, value) and name == "differentiable":
            refuse(owner, name, "False (the step has no derivative)", value)


def check_hyperparameters(owner: str, group: Group, ranges: bool = True) -> None:
    """What a schedule may have changed since the last step.

    A schedule that has run out may leave any number behind. That is an error in a step, but not in
    a checkpoint, which is checked without `ranges`.
    """
    betas = group["betas"]
    if type(betas) is not tuple:
        betas = plain(betas)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        refuse(owner, "betas", "two numbers", repr(betas))
    if not isinstance(seed := group["rounding_seed"], int) and not isinstance(plain(seed), int):
        refuse(owner, "rounding_seed", "an int", repr(seed))
    numbers = [*_scheduled(group), ("max_grad_norm", max_grad_norm(group), checks.BOUND)]
    if "max_coeff" in group:
        numbers.append(("max_coeff", group["max_coeff"], checks.BOUND))
        numbers.append(("min_coeff", group["min_coeff"], checks.NON_NEGATIVE))
    for name, value, valid in numbers:
        check_number(owner, name, value, valid if ranges else checks.ANY)
    if ranges and "max_coeff" in group:
        checks.check_ratio_bounds(owner, group["max_coeff"], group["min_coeff"])


def check_one_clipping_norm(owner: str, groups: Sequence[Group]) -> None:
    first = max_grad_norm(groups[0])
    for group in groups:
        if max_grad_norm(group) != first:
            expected = f"one value for all groups ({first} in the first), as the norm spans them"
            refuse(owner, "max_grad_norm", expected, group["max_grad_norm"])


def check_group(
    owner: str, group: Group, params: Sequence[torch.Tensor], ranges: bool = True
) -> None:
    """A normalized group, from the constructor or from a checkpoint."""
    if group["format_version"] > FORMAT_VERSION:
        expected = f"at most {FORMAT_VERSION} (upgrade torchops_ds to load this)"
        refuse(owner, "format_version", expected, group["format_version"])
    if group.get("amsgrad"):
        refuse(owner, "amsgrad", "False (AMSGrad is not implemented)", group["amsgrad"])
    for name in _SWITCHES:
        switch(owner, name, group.get(name, False))
    check_hyperparameters(owner, group, ranges)

    state_dtype, stochastic = group["state_dtype"], group["stochastic_rounding"]
    if state_dtype is not None and state_dtype not in FLOAT_DTYPES:
        expected = "None, or float32, bfloat16, float16 or float64, as torch's dtype or by name"
        refuse(owner, "state_dtype", expected, repr(state_dtype))
    if stochastic and state_dtype == torch.float16:
        refuse(owner, "state_dtype", "bfloat16 or float32 with stochastic_rounding", "float16")
    if stochastic and group["master_weights"] and state_dtype != torch.bfloat16:
        expected = "False with master_weights, unless state_dtype is bfloat16 (nothing to round)"
        refuse(owner, "stochastic_rounding", expected, True)
    for index, param in enumerate(params):
        if param.requires_grad:
            check_param(owner, group, index, param)


def check_param(owner: str, group: Group, index: int, param: torch.Tensor) -> None:
    name, got = f"params[{index}]", dtype_text(param.dtype)
    if param.layout != torch.strided:
        refuse(owner, name, "a dense tensor", str(param.layout).removeprefix("torch."))
    if param.dtype not in FLOAT_DTYPES:
        refuse(owner, name, "float32, bfloat16, float16 or float64", got)
    _shards.check_param(owner, name, param, max_grad_norm(group) > 0 or "max_coeff" in group)
    state_dtype = named_dtype(group["state_dtype"])
    if state_dtype is not None and (state_dtype == torch.float64) != (param.dtype == torch.float64):
        expected = f"float64 if and only if state_dtype is (it is {dtype_text(state_dtype)})"
        refuse(owner, name, expected, got)
    if (
        group["stochastic_rounding"]
        and param.dtype == torch.float16
        and not group["master_weights"]
    ):
        refuse(owner, name, "bfloat16 or float32 with stochastic_rounding", got)
