from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._base import Controls, FusedOptimizer
from ._batch import Batch
from ._options import switch
from ._values import Group


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay, in one pass over memory.

    With `c1 = 1 - beta1**step` and `c2 = 1 - beta2**step` (both 1 without `bias_correction`)::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= lr * (weight_decay * p + (m / c1) / (sqrt(v / c2) + eps))

    In L2 mode, `weight_decay * p` is added to `g` instead.

    Args:
        amsgrad: must be False.
        set_grad_none: what `zero_grad()` does by default.
        maximize: climb the gradient.
        max_grad_norm: clip to this L2 norm over all groups, and skip a step whose norm is not
            finite. 0 or None is off.
        state_dtype: of the moments. None is the parameter's, or float32 for a float16 parameter
            or one with a master.
        master_weights: keep and update a float32 copy of each 16-bit parameter.
        stochastic_rounding: round bfloat16 weights and moments without bias.
        rounding_seed: chooses the random bits of that rounding.
        keep_options: loading keeps the five options above, and converts the state.
        norm_group: a process group whose ranks step different parameters, as pipeline stages do.
            The clipping norm then spans them.
        fused: False leaves unscaling and skipping to GradScaler, as torch's unfused optimizers do.
        foreach, capturable: as in torch's signature; they change nothing.
        differentiable: must be False.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdam([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _moment_names = ("exp_avg", "exp_avg_sq")
    _scalar_names = ("eps", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float | torch.Tensor = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float | torch.Tensor = 0.0,
        amsgrad: bool = False,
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
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            # Torch's name, for its checkpoints.
            decoupled_weight_decay=switch(self._name, "adam_w_mode", adam_w_mode),
            weight_decay=weight_decay,
            amsgrad=amsgrad,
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

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "adam_w_mode" in param_group:
            mode = param_group.pop("adam_w_mode")
            param_group["decoupled_weight_decay"] = switch(self._name, "adam_w_mode", mode)
        super().add_param_group(param_group)

    def _options_of(self, batch: Batch, controls: Controls) -> dict[str, Any]:
        return {
            "adam_w_mode": bool(batch.group["decoupled_weight_decay"]),
            "bias_correction": bool(batch.group["bias_correction"]),
            **self._op_options(batch, controls),
        }

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        for batch in batches:
            batch.run(torch.ops.deepspeed.fused_adam_.default, self._options_of(batch, controls))
