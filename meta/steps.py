"""From the arguments of each optimizer op to a checked Step: the twin of csrc/ops/entries/.

The fake kernels stop here; the portable kernels go on to compute.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import checks
from .call import NARROW_DTYPES, Call, Operands, Scalar
from .checks import BETA, NON_NEGATIVE, POSITIVE, SWITCH, dtype_text, number_text, refuse

Tensors = Sequence[Tensor]

_RANGES = {
    "lr": checks.RATE,
    "beta1": BETA,
    "beta2": BETA,
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
}


@dataclass
class Step:
    call: Call
    lr: Scalar = 0.0
    beta1: Scalar = 0.0
    beta2: Scalar = 0.0
    eps: Scalar = 0.0
    weight_decay: Scalar = 0.0
    grad_scale: Scalar = 1.0
    found_inf: Scalar = 0.0
    grad_norm: Scalar = 0.0
    max_grad_norm: float = 0.0
    min_coeff: float = 0.0
    max_coeff: float = 0.0
    number: float = 1
    """The step being taken, for slots without a count of their own."""
    decoupled_decay: bool = True
    bias_correction: bool = True
    eps_inside_sqrt: bool = False
    maximize: bool = False
    squared_norms: Tensor | None = None


def _fused(
    op: str,
    params: Tensors,
    grads: Tensors,
    moments: Sequence[Operands],
    steps: Tensors,
    hyperparameters: dict[str, Tensor],
    *,
    maximize: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    grad_norm: Tensor | None = None,
    max_grad_norm: float = 0.0,
    master_params: Tensors | None = None,
    rounding_keys: Sequence[int] | None = None,
) -> Step:
    call = Call(
        op, ("grads", grads), ("params", params), moments, steps, master_params, None, rounding_keys
    )
    step = Step(call, maximize=maximize)
    for name, tensor in hyperparameters.items():
        setattr(step, name, call.scalar(name, tensor, _RANGES[name]))
    if grad_scale is not None:
        step.grad_scale = call.scalar("grad_scale", grad_scale, POSITIVE)
    if found_inf is not None:
        step.found_inf = call.flag("found_inf", found_inf)
    step.max_grad_norm = call.number("max_grad_norm", max_grad_norm, checks.BOUND)
    if grad_norm is not None and max_grad_norm == 0:
        refuse(op, "max_grad_norm", "a number > 0 beside grad_norm", 0)
    if grad_norm is None and max_grad_norm > 0:
        refuse(op, "grad_norm", "a tensor beside max_grad_norm", None)
    if grad_norm is not None:
        step.grad_norm = call.scalar("grad_norm", grad_norm, checks.ANY)
    return step


def _with_moments(
    op: str,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensors,
    *hyperparameters: Tensor,
    bias_correction: bool = True,
    **options: Any,
) -> Step:
    moments = [("exp_avgs", exp_avgs), ("exp_avg_sqs", exp_avg_sqs)]
    named = dict(zip(_RANGES, hyperparameters, strict=True))
    step = _fused(op, params, grads, moments, steps, named, **options)
    step.bias_correction = bias_correction
    return step


def _fused_adam(*arguments: Any, adam_w_mode: bool = True, **options: Any) -> Step:
    step = _with_moments("fused_adam_", *arguments, **options)
    step.decoupled_decay = adam_w_mode
    return step


def _fused_lion(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    steps: Tensors,
    *hyperparameters: Tensor,
    **options: Any,
) -> Step:
    named = dict(zip(("lr", "beta1", "beta2", "weight_decay"), hyperparameters, strict=True))
    return _fused("fused_lion_", params, grads, [("exp_avgs", exp_avgs)], steps, named, **options)


def _fused_lamb(
    op: str,
    *arguments: Any,
    eps_inside_sqrt: bool = False,
    max_coeff: float = 10.0,
    min_coeff: float = 0.01,
    **options: Any,
) -> Step:
    step = _with_moments(op, *arguments, **options)
    checks.check_ratio_bounds(op, max_coeff, min_coeff)
    step.eps_inside_sqrt, step.max_coeff, step.min_coeff = eps_inside_sqrt, max_coeff, min_coeff
    return step


def _lamb_apply(*arguments: Any, **options: Any) -> Step:
    step = _fused_lamb("_lamb_apply_", *arguments[:-1], **options)
    step.squared_norms = step.call.norms("squared_norms", arguments[-1])
    return step


def _grad_norm(grads: Tensors, *, grad_scale: Tensor | None = None) -> Step:
    step = Step(Call("grad_norm", ("grads", grads)))
    if grad_scale is not None:
        step.grad_scale = step.call.scalar("grad_scale", grad_scale, POSITIVE)
    return step


def _with_numbers(call: Call, *hyperparameters: float, number: int) -> Step:
    step = Step(call)
    for (name, valid), value in zip(_RANGES.items(), hyperparameters, strict=True):
        setattr(step, name, call.number(name, value, valid))
    step.number = call.number("step", number, checks.STEP)
    return step


def _multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    number: int,
    adam_w_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Step:
    moments = [("exp_avgs", exp_avgs), ("exp_avg_sqs", exp_avg_sqs)]
    call = Call("multi_tensor_adam", ("grads", grads), ("params", params), moments)
    step = _with_numbers(call, lr, beta1, beta2, eps, weight_decay, number=number)
    step.decoupled_decay = bool(call.number("adam_w_mode", adam_w_mode, SWITCH))
    step.bias_correction = bool(call.number("bias_correction", bias_correction, SWITCH))
    step.found_inf = call.flag("noop_flag", noop_flag)
    return step


def _multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor,
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    number: int,
    weight_decay: float,
) -> Step:
    call = Call("multi_tensor_lion", ("grads", grads), ("params", params), [("exp_avgs", exp_avgs)])
    step = _with_numbers(call, lr, beta1, beta2, 0.0, weight_decay, number=number)
    step.found_inf = call.flag("noop_flag", noop_flag)
    return step


def _lamb(
    p: Tensor,
    p_copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    number: int,
    eps_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Step:
    moments = [("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)]
    call = Call("lamb", ("grad", grad), ("p", p), moments, copy=("p_copy", p_copy))
    step = _with_numbers(call, lr, beta1, beta2, eps, weight_decay, number=number)
    checks.check_ratio_bounds("lamb", max_coeff, min_coeff)
    step.max_coeff, step.min_coeff = max_coeff, min_coeff
    step.grad_scale = call.number("grad_scale", grad_scale, POSITIVE)
    step.eps_inside_sqrt = not call.number("eps_mode", eps_mode, SWITCH)
    step.bias_correction = bool(call.number("bias_correction", bias_correction, SWITCH))
    return step


def _single_adam(
    op: str,
    number: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    adamw_mode: bool = True,
) -> Step:
    moments = [("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)]
    call = Call(op, ("grad", grad), ("param", param), moments)
    step = _with_numbers(call, lr, beta1, beta2, eps, weight_decay, number=number)
    step.decoupled_decay, step.bias_correction = adamw_mode, bias_correction
    return step


def _adam_rollback(*arguments: Any) -> Step:
    op = "adam_rollback"
    step = _single_adam(op, *arguments)
    (slot,) = step.call.slots
    stored = zip(("param", "exp_avg", "exp_avg_sq"), (slot.param, *slot.moments), strict=True)
    for name, tensor in stored:
        if tensor.dtype in NARROW_DTYPES:
            expected = "float32 or float64 (a step in 16 bits cannot be undone)"
            refuse(op, name, expected, dtype_text(tensor.dtype))
    # Where rounding to the kernel's precision gives 0, or 1.
    wide = slot.param.dtype == torch.float64
    lowest, below_one, above_one = (0.0, 0.0, 0.0) if wide else (2.0**-150, 2.0**-25, 2.0**-24)
    for name, beta in (("beta1", float(step.beta1)), ("beta2", float(step.beta2))):
        if beta <= lowest:
            refuse(op, name, "a number > 0 (a beta of 0 erases the moment)", number_text(beta))
    shrink = float(step.lr * step.weight_decay)
    if step.decoupled_decay and 1 - below_one <= shrink <= 1 + above_one:
        expected = "lr * weight_decay other than 1 (it erases the parameter)"
        refuse(op, "weight_decay", expected, number_text(shrink))
    return step


_PARSERS: dict[str, Callable[..., Step]] = {
    "fused_adam_": _fused_adam,
    "fused_lion_": _fused_lion,
    "fused_lamb_": partial(_fused_lamb, "fused_lamb_"),
    "grad_norm": _grad_norm,
    "_lamb_moments_": partial(_fused_lamb, "_lamb_moments_"),
    "_lamb_apply_": _lamb_apply,
    "multi_tensor_adam": _multi_tensor_adam,
    "multi_tensor_lion": _multi_tensor_lion,
    "lamb": _lamb,
    "adam_update": partial(_single_adam, "adam_update"),
    "adam_rollback": _adam_rollback,
}


def checked_step(op: str, *arguments: Any, **options: Any) -> Step:
    """Check the arguments of `op`, as the dispatcher passes them to a Python kernel."""
    step = _PARSERS[op](*arguments, **options)
    step.call.finish()
    return step


def check_step(
    gate: Tensor,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors | None,
    exp_avg_sqs: Tensors | None,
    steps: Tensors | None,
    master_params: Tensors | None,
    rounding_keys: Sequence[int] | None,
    *hyperparameters: Tensor | None,
) -> None:
    lists = {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    moments = [(name, tensors) for name, tensors in lists.items() if tensors is not None]
    leads = ("grads", grads), ("params", params)
    call = Call("step", *leads, moments, steps, master_params, None, rounding_keys)
    for (name, valid), tensor in zip(_RANGES.items(), hyperparameters, strict=False):
        if tensor is not None:
            call.scalar(name, tensor, valid)
    call.finish()
