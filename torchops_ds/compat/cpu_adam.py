"""DeepSpeed's `cpu_adam` module: Adam on one tensor, its rollback, and ZenFlow's worker."""

import math
from typing import Any

import torch

from .. import _checks as checks
from ._calls import Number, adamw_modes, as_tensors, run, whole
from ._zenflow import (
    zenflow_adam_create,
    zenflow_adam_ctrl_exit,
    zenflow_adam_ctrl_init,
    zenflow_adam_ctrl_size,
    zenflow_adam_destroy,
    zenflow_adam_register_group,
    zenflow_adam_run_worker,
    zenflow_adam_submit,
    zenflow_adam_wait,
)

__all__ = [
    "adam_block_numel",
    "adam_copy_supported",
    "adam_grad_scale_supported",
    "adam_rollback",
    "adam_update",
    "adam_update_scaled",
    "adam_update_scaled_copy",
    "create_adam",
    "destroy_adam",
    "zenflow_adam_create",
    "zenflow_adam_ctrl_exit",
    "zenflow_adam_ctrl_init",
    "zenflow_adam_ctrl_size",
    "zenflow_adam_destroy",
    "zenflow_adam_register_group",
    "zenflow_adam_run_worker",
    "zenflow_adam_submit",
    "zenflow_adam_wait",
]


def create_adam(
    optimizer_id: int,
    lr: Number = 1e-3,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    adamw_mode: bool = True,
    should_log: bool = False,
) -> int:
    """Only `adamw_mode` is kept: every update brings its own hyperparameters."""
    adamw_modes.entries[optimizer_id] = bool(adamw_mode)
    return 0


def destroy_adam(optimizer_id: int) -> int:
    adamw_modes.entries.pop(optimizer_id, None)  # called from __del__, so any id is fine
    return 0


def _entry(name: str) -> Any:
    def entry(
        optimizer_id: int,
        step: Number,
        lr: Number,
        beta1: Number,
        beta2: Number,
        eps: Number,
        weight_decay: Number,
        bias_correction: bool,
        param: torch.Tensor,
        grad: torch.Tensor,
        exp_avg: torch.Tensor,
        exp_avg_sq: torch.Tensor,
    ) -> int:
        run(
            getattr(torch.ops.deepspeed, name).default,
            (param, exp_avg, exp_avg_sq),
            whole(name, "step", step),
            *(float(lr), float(beta1), float(beta2), float(eps), float(weight_decay)),
            *(bool(bias_correction), param, grad, exp_avg, exp_avg_sq),
            adamw_modes.get(name, optimizer_id),
        )
        return 0

    entry.__name__ = entry.__qualname__ = name
    entry.__doc__ = f"torch.ops.deepspeed.{name}, in the decay mode given to `create_adam`."
    return entry


adam_update = _entry("adam_update")
adam_rollback = _entry("adam_rollback")


# The rest is called by DeepSpeed 0.20.


def adam_update_scaled(
    optimizer_id: int,
    step: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    bias_correction: bool,
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    grad_scale: Number,
) -> int:
    """`adam_update` with the gradient `grad * grad_scale`."""
    op, factor = "adam_update_scaled", float(grad_scale)
    taken = checks.checked(op, "step", whole(op, "step", step), checks.STEP) - 1
    if not 0 < factor < math.inf:  # fused_adam_ divides, by a finite positive number
        grad, factor = grad * factor, 1.0
    *hyperparameters, divisor = as_tensors(lr, beta1, beta2, eps, weight_decay, 1 / factor)
    steps = [torch.tensor(taken, dtype=torch.float32, device=param.device)]
    torch.ops.deepspeed.fused_adam_.default(
        *([param], [grad], [exp_avg], [exp_avg_sq], steps, *hyperparameters),
        adam_w_mode=adamw_modes.get(op, optimizer_id),
        bias_correction=bool(bias_correction),
        grad_scale=divisor,
    )
    return 0


def adam_update_scaled_copy(*arguments: Any) -> int:
    """`adam_update_scaled`, whose result also goes to a last argument, `params_copy`."""
    *update, copy = arguments
    param = update[8]
    if copy.shape != param.shape:
        expected = f"shape {checks.shape_text(param.shape)} (like param)"
        got = checks.shape_text(copy.shape)
        checks.refuse("adam_update_scaled_copy", "params_copy", expected, got)
    adam_update_scaled(*update)
    copy.copy_(param.detach())
    return 0


def adam_grad_scale_supported() -> bool:
    return True


def adam_copy_supported() -> bool:
    return True


def adam_block_numel() -> int:
    """A tensor may be updated in pieces of any size: body and tail give the same bits."""
    return 1
