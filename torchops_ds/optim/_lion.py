from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._base import Controls, FusedOptimizer
from ._batch import Batch


class FusedLion(FusedOptimizer):
    """Lion, in one pass over memory::

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    The sign of 0 is 0, and that of NaN is NaN. The keyword options are FusedAdam's.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedLion([p], lr=0.1)
    >>> p.grad = torch.tensor([5.0, -0.01])
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 1.1000])
    """

    _moment_names = ("exp_avg",)
    _scalar_names = ("weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        weight_decay: float | torch.Tensor = 0.0,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = 0.0,
        state_dtype: torch.dtype | str | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        rounding_seed: int = 0,
        keep_options: bool = False,
        norm_group: Any = None,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            set_grad_none=set_grad_none,
            maximize=maximize,
            max_grad_norm=max_grad_norm,
            state_dtype=state_dtype,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            rounding_seed=rounding_seed,
            keep_options=keep_options,
            norm_group=norm_group,
            fused=fused,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        for batch in batches:
            batch.run(torch.ops.deepspeed.fused_lion_.default, self._op_options(batch, controls))
