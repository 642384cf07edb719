"""What `torch.optim.Optimizer`, its schedulers and GradScaler keep on an optimizer."""

import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

SCALES_IN_STEP = "_step_supports_amp_scaling"
"""If it is true, GradScaler leaves unscaling and skipping to `step`."""
SCALER_ATTRIBUTES = ("grad_scale", "found_inf")
"""GradScaler then sets these on the optimizer, for the length of the step."""


class OptimizerProtocols:
    """Class attributes that torch looks for on an optimizer."""

    # A scheduler's wrapper around `step` would set it.
    _opt_called = True
    # Under other names the scale would never reach us. GradScaler must then unscale by itself.
    _step_supports_amp_scaling = {*SCALER_ATTRIBUTES} <= {
        *torch.amp.GradScaler.step.__code__.co_names
    }


def keep_schedulers_from_wrapping(step: Function) -> Function:
    """A scheduler wraps `step` to see that it ran first, in a function that Dynamo refuses."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def load_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks to run before `load_state_dict`, and those to run after it."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def has_step_pre_hooks(optimizer: Any) -> bool:
    shared = sys.modules[torch.optim.Optimizer.__module__]._global_optimizer_pre_hooks
    return bool(optimizer._optimizer_step_pre_hooks or shared)


def loss_scales() -> list[torch.Tensor]:
    """The scale of each GradScaler that has scaled a loss."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler))
    return [each._scale for each in scalers if getattr(each, "_scale", None) is not None]
