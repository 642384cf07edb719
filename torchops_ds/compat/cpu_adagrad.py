"""DeepSpeed's `cpu_adagrad` module: Adagrad on one tensor."""

import torch

from .._checks import STEP, checked
from ._calls import Number, Registry, as_tensors, whole

__all__ = ["adagrad_update", "create_adagrad", "destroy_adagrad"]

_optimizers: Registry[bool] = Registry("optimizer_id", "create_adagrad")


def create_adagrad(
    optimizer_id: int,
    lr: Number = 1e-2,
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    should_log: bool = False,
) -> int:
    """Only the id is kept: every update brings its own hyperparameters."""
    _optimizers.entries[optimizer_id] = True
    return 0


def destroy_adagrad(optimizer_id: int) -> int:
    _optimizers.entries.pop(optimizer_id, None)  # called from __del__, so any id is fine
    return 0


def adagrad_update(
    optimizer_id: int,
    step: Number,
    lr: Number,
    eps: Number,
    weight_decay: Number,
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> int:
    op = "adagrad_update"
    _optimizers.get(op, optimizer_id)
    checked(op, "step", whole(op, "step", step), STEP)  # without lr_decay, it changes nothing
    count = torch.zeros((), dtype=torch.float32, device=param.device)
    torch.ops.deepspeed.fused_adagrad_.default(
        [param], [grad], [exp_avg_sq], [count], *as_tensors(lr, 0.0, weight_decay, eps)
    )
    return 0
