import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._base import Controls, FusedOptimizer
from ._batch import Batch, by_place

# Marks a parameter without a gradient among the trust ratios, which are never negative.
_NOT_STEPPED = -1.0


class FusedLamb(FusedOptimizer):
    """DeepSpeed's variant of LAMB. With Adam's `m`, `v`, `c1` and `c2`, for each tensor::

        u = m / (sqrt(v) + eps) + weight_decay * p
        r = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if a norm is 0
        p -= lr * sqrt(c2) / c1 * r * u

    `eps_inside_sqrt` divides by `sqrt(v + eps)` instead. The other options are FusedAdam's.

    >>> p = torch.nn.Parameter(torch.full((2,), 4.0))
    >>> optimizer = FusedLamb([p], lr=0.1, bias_correction=False)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([3.6000, 3.6000])
    """

    _moment_names = ("exp_avg", "exp_avg_sq")
    _scalar_names = ("eps", "weight_decay")
    _report_names = (*FusedOptimizer._report_names, "_ratios")
    _ratios: torch.Tensor

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float | torch.Tensor = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float | torch.Tensor = 0.0,
        max_grad_norm: float | None = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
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
            eps_inside_sqrt=eps_inside_sqrt,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            max_coeff=max_coeff,
            min_coeff=min_coeff,
            amsgrad=amsgrad,
            maximize=maximize,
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

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio of each parameter that had a gradient in the last step, in order."""
        return [ratio for ratio in self._ratios.tolist() if ratio >= 0 or math.isnan(ratio)]

    def _prepare_reports(self) -> None:
        super()._prepare_reports()
        count = sum(len(group["params"]) for group in self.param_groups)
        self._keep_report("_ratios", (count,), _NOT_STEPPED)

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        ops, ratios = torch.ops.deepspeed, []
        for place, members in by_place([batch.place for batch in batches], batches):
            calls = [(batch, self._options_of(batch, controls)) for batch in members]
            if place.sharding is None:
                for batch, options in calls:
                    ratios.append((batch, batch.run(ops.fused_lamb_.default, options)))
                continue
            # One sum over the ranks for all tensors of all groups.
            local = [batch.run(ops._lamb_moments_.default, options) for batch, options in calls]
            whole = place.sharding.sum_over_shards(torch.cat(local))
            parts = whole.split([len(part) for part in local])
            for (batch, options), part, mine in zip(calls, parts, local, strict=True):
                norms = part.to(mine.dtype)
                ratios.append((batch, batch.run(ops._lamb_apply_.default, options, norms)))
        self._ratios.fill_(_NOT_STEPPED)
        for batch, values in ratios:
            self._report(batch, values)

    def _options_of(self, batch: Batch, controls: Controls) -> dict[str, Any]:
        group = batch.group
        return {
            "bias_correction": bool(group["bias_correction"]),
            "eps_inside_sqrt": bool(group["eps_inside_sqrt"]),
            "max_coeff": float(group["max_coeff"]),
            "min_coeff": float(group["min_coeff"]),
            **self._op_options(batch, controls),
        }

    def _report(self, batch: Batch, ratios: torch.Tensor) -> None:
        # Slice by slice: an index tensor would have to be sent to the device in every step.
        indices, start = batch.indices, 0
        ends = [len(indices)]
        if indices[-1] - indices[0] >= len(indices):
            ends = [i for i in range(1, len(indices)) if indices[i] != indices[i - 1] + 1] + ends
        for end in ends:
            first = batch.first_number + indices[start]
            self._ratios[first : first + end - start].copy_(ratios[start:end])
            start = end
