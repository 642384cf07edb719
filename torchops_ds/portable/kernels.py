"""The portable kernel of each optimizer op."""

from collections.abc import Callable
from typing import Any

import torch

from ..meta.checks import refuse
from ..meta.steps import Step, checked_step
from . import rules
from .operands import Operands, Settings


def _each(rule: Callable[[Operands, Settings], Any], step: Step) -> list[Any]:
    settings = Settings(step)
    return [rule(Operands(slot, settings), settings) for slot in step.call.slots]


def _stack(step: Step, rows: list[torch.Tensor], dtype: torch.dtype, *shape: int) -> torch.Tensor:
    if not rows:
        return torch.empty(0, *shape, dtype=dtype, device=step.call.device)
    return torch.stack([row.to(dtype) for row in rows])


def _adam(step: Step) -> None:
    _each(rules.adam, step)


def _lion(step: Step) -> None:
    _each(rules.lion, step)


def _adam_rollback(step: Step) -> None:
    (slot,) = step.call.slots
    if not all(tensor.isfinite().all() for tensor in (slot.grad, slot.param, *slot.moments)):
        expected = "finite values (a step that met inf or NaN cannot be undone)"
        refuse(step.call.op, "grad, param and moments", expected, "inf or NaN")
    _each(rules.adam_rollback, step)


def _lamb(step: Step) -> torch.Tensor:
    def both_passes(tensors: Operands, settings: Settings) -> torch.Tensor:
        return rules.lamb_apply(tensors, settings, rules.lamb_moments(tensors, settings))

    return _stack(step, _each(both_passes, step), torch.float32)


def _lamb_moments(step: Step) -> torch.Tensor:
    return _stack(step, _each(rules.lamb_moments, step), step.call.norm_dtype, 2)


def _lamb_apply(step: Step) -> torch.Tensor:
    assert step.squared_norms is not None
    rows = iter(step.squared_norms.unbind())
    ratios = _each(lambda tensors, settings: rules.lamb_apply(tensors, settings, next(rows)), step)
    return _stack(step, ratios, torch.float32)


def _grad_norm(step: Step) -> torch.Tensor:
    dtype, settings = step.call.norm_dtype, Settings(step)
    # Not vector_norm: it adds one by one on some devices, and loses digits on large tensors.
    squares = [
        (slot.grad.to(dtype) * settings.grad_shrink).square().sum() for slot in step.call.slots
    ]
    return (_stack(step, squares, dtype).sum().sqrt() * settings.grad_factor).to(dtype)


_KERNELS: dict[str, Callable[[Step], torch.Tensor | None]] = {
    "fused_adam_": _adam,
    "fused_lion_": _lion,
    "fused_lamb_": _lamb,
    "grad_norm": _grad_norm,
    "_lamb_moments_": _lamb_moments,
    "_lamb_apply_": _lamb_apply,
    "multi_tensor_adam": _adam,
    "multi_tensor_lion": _lion,
    "lamb": _lamb,
    "adam_update": _adam,
    "adam_rollback": _adam_rollback,
}


@torch.no_grad()
def portable_kernel(op: str, *arguments: Any, **options: Any) -> torch.Tensor | None:
    return _KERNELS[op](checked_step(op, *arguments, **options))
