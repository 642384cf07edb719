"""The classes that choose the rate, or need no schedule for it."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import _shards
from .._interrupts import deferred_interrupt
from .._rules import schedule_free
from .._rules.prodigy import ProdigyRules
from .._rules.step import Step
from .._step import buckets, upkeep
from .._tensors import lasting_tensors
from .._torch.compiler import never_traced
from .._torch.tensors import drop_gathered_weights
from .._values import Group, Scalar
from ._base import FusedOptimizer


class FusedProdigy(FusedOptimizer):
    """Prodigy (Mishchenko and Defazio, 2024): AdamW that finds its own learning rate.

    With `rate = d * lr`, and sums over the whole model::

        numerator = beta3 * numerator + d / d0 * rate * sum(g * (p0 - p))
        s = beta3 * s + d / d0 * rate * g
        m = beta1 * m + (1 - beta1) * d * g
        v = beta2 * v + (1 - beta2) * (d * g) ** 2
        d = max(d, d_coef * numerator / sum(abs(s)))
        p -= rate * (weight_decay * p + m / (sqrt(v) + d * eps))

    It has the arguments of `prodigyopt.Prodigy`, and loads its checkpoints. Each group's "d" is the
    current estimate, as a tensor with no dimensions.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr: multiplies the estimate. Leave it at 1, or let a schedule take it from there to 0.
        betas, eps, weight_decay, d0, d_coef: as in the formula.
        beta3: None is the root of `betas[1]`.
        decouple: False adds `weight_decay * p` to `g` instead.
        use_bias_correction: multiply the rate by Adam's correction.
        safeguard_warmup: `s` takes `d` for `rate`, so that a warm-up does not inflate the estimate.
        growth_rate: the most that `d` is multiplied by in one step.
        slice_p: keep `s` and `p0` only for every so manyth element.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.zeros(2))
    >>> optimizer = FusedProdigy([p])
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     (p - 3).square().sum().backward()
    ...     optimizer.step()
    >>> p.detach().round(decimals=2)
    tensor([3., 3.])
    """

    _rule_set = ProdigyRules

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        beta3: float | None = None,
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        slice_p: int = 1,
        **options: Any,
    ) -> None:
        options.pop("fsdp_in_use", None)  # prodigyopt's; DTensors tell that by themselves
        defaults: Group = dict(lr=lr, betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay)
        defaults.update(decouple=decouple, use_bias_correction=use_bias_correction)
        defaults.update(safeguard_warmup=safeguard_warmup, d0=d0, d_coef=d_coef)
        defaults.update(
            growth_rate=growth_rate, slice_p=slice_p, d=d0, d_max=d0, d_numerator=0.0, k=0
        )
        super().__init__(params, defaults, **options)

    def _admit(self, group: Group) -> None:
        if group is self.param_groups[0]:  # it may have a d0 of its own
            group.update(
                {name: group["d0"] for name in ("d", "d_max") if group[name] is self.defaults[name]}
            )
        super()._admit(group)


class FusedAdamWScheduleFree(FusedOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024), which averages in place of a decaying rate.

    With `u` AdamW's direction without a momentum, and `c` this step's share of the average::

        z -= lr * u
        x = (1 - c) * x + c * z
        y = beta1 * x + (1 - beta1) * z

    The model holds `y` after `train()`, and the average `x` after `eval()`. It has the arguments of
    `schedulefree.AdamWScheduleFree`, and loads its checkpoints.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, eps, weight_decay: as in the formula, and as for AdamW.
        warmup_steps: the rate rises in a line over so many steps.
        r, weight_lr_power: step `k` has the weight `k**r * largest_lr**weight_lr_power` in `x`.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdamWScheduleFree([p], lr=0.1)
    >>> optimizer.train()
    >>> p.sum().backward()
    >>> optimizer.step(), optimizer.step(), optimizer.eval()
    (None, None, None)
    >>> p.detach()
    tensor([0.8500, 0.8500])
    """

    _rule_set = schedule_free.ScheduleFreeRules

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.0025,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(warmup_steps=warmup_steps, r=r, weight_lr_power=weight_lr_power)
        defaults.update(k=0, lr_max=-1.0, weight_sum=0.0, scheduled_lr=0.0, train_mode=False)
        super().__init__(params, defaults, **options)

    def train(self) -> None:
        """Give the model the weights that gradients are taken at. A first step needs it too.

        >>> optimizer = FusedAdamWScheduleFree([torch.ones(2)])
        >>> optimizer.train()
        >>> optimizer.param_groups[0]["train_mode"]
        True
        """
        self._switch(to_train=True)

    def eval(self) -> None:
        """Give the model the average, to evaluate it or to save it.

        >>> FusedAdamWScheduleFree([torch.ones(2)]).eval()
        """
        self._switch(to_train=False)

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        group["train_mode"] = self.param_groups[0]["train_mode"]

    def _switch(self, to_train: bool) -> None:
        if any(group["train_mode"] != to_train for group in self.param_groups):
            self._move_weights(to_train)

    @never_traced
    def _move_weights(self, to_train: bool) -> None:
        context = self._context
        if context.is_in_backward:
            raise RuntimeError(
                f"{context.name}: expected no change of mode inside step_in_backward()"
            )
        with context.lock, lasting_tensors(), deferred_interrupt():
            self._settle()
            context.check_groups()
            upkeep.end_loading(context)
            shares = context.those(lambda param: bool(self.state.get(param)))
            shares = [
                x for x in shares if self.param_groups[x.group_number]["train_mode"] != to_train
            ]
            params = context.params_in(shares)
            if any(map(_shards.is_sharded, params)):
                drop_gathered_weights()
            if context.store.on_host:
                upkeep.adopt_state(context, params)
            found = buckets.collect(context, buckets.tensors_of(context, shares, with_grads=False))
            self._executor.check(found, {}, with_grads=False)
            torch.autograd.graph.increment_version(params)  # a DTensor's is not its shard's
            with context.store.stepping():
                step = Step(context.store, {}, context.kinds)
                schedule_free.move_weights(step, found, to_average=not to_train)
            for group in self.param_groups:
                group["train_mode"] = to_train
