"""Has DDP accumulate in its buckets, so that each gradient lies on the device once.

`gradient_as_bucket_view` alone is not enough under the Trainer. That drops the gradients after each
step, and a pass that DDP does not reduce then makes new ones beside the buckets.
"""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class Buckets:
    """Until `after_step` has seen the buckets, DDP must reduce every pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._params: list[Any] = [param for param in ddp.parameters() if param.requires_grad]
        self._waiting: dict[torch.Tensor, torch.Tensor] = {}
        self._hooks: list[Any] = []
        if ddp.static_graph or not ddp.find_unused_parameters:
            self._hooks.append(ddp.register_forward_pre_hook(self._make_room))
            self._hooks.append(ddp.module.register_forward_pre_hook(self._restore))

    def after_step(self) -> None:
        """The gradients lie in the buckets now. The next ones move there as they arrive."""
        self._remove_hooks()
        for param in (param for param in self._params if param.grad is not None):
            hook = functools.partial(_move_into, param.grad)
            self._hooks.append(param.register_post_accumulate_grad_hook(hook))

    def _make_room(self, *_: Any) -> None:
        """Before its second pass DDP makes new buckets, while the gradients hold the old ones."""
        for param in self._params if torch.is_grad_enabled() else ():
            if param.grad is not None:
                self._waiting[param] = param.grad.cpu()
                param.grad = param.grad.new_zeros(()).expand_as(param)

    def _restore(self, *_: Any) -> None:
        if self._waiting:
            self._remove_hooks()
        while self._waiting:
            param, values = self._waiting.popitem()
            is_in_a_bucket = 0 not in param.grad.stride()  # type: ignore[union-attr]
            param.grad = param.grad.copy_(values) if is_in_a_bucket else values.to(param.device)  # type: ignore[union-attr]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _move_into(bucket: torch.Tensor, param: Any) -> None:
    if param.grad is not None and param.grad.data_ptr() != bucket.data_ptr():
        param.grad = bucket.copy_(param.grad)
