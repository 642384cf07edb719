"""The classes. Each names its rules and its arguments; the driver does the rest."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._checks import NON_NEGATIVE, refuse
from .._rules import Rule
from ..swap._arguments import PathArgument, encoded_path
from ._driver import FusedOptimizer
from ._family import Family
from ._muon_class import FusedMuon
from ._options import check_number, switch
from ._values import Group, Scalar

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedLamb",
    "FusedLion",
    "FusedMuon",
    "FusedSGD",
    "SwappedAdam",
]


class _AdamFamily(Family):
    def rule_of_group(self, group: Group) -> Rule:
        return self.rules[1] if group["amsgrad"] else self.rules[0]

    def check(self, owner: str, group: Group) -> None:
        switch(owner, "amsgrad", group["amsgrad"])


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay, in one pass over memory.

    With `c1 = 1 - beta1**step` and `c2 = 1 - beta2**step` (both 1 without `bias_correction`)::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= lr * (weight_decay * p + (m / c1) / (sqrt(v / c2) + eps))

    In L2 mode, `weight_decay * p` is added to `g` instead. `amsgrad` divides by the largest `v` so
    far. `set_grad_none` is what `zero_grad()` does by default. The keyword options are described
    under the base class.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdam([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _family = _AdamFamily("adam", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: Scalar = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(
            bias_correction=bias_correction, amsgrad=amsgrad, set_grad_none=set_grad_none
        )
        # Torch's name, for its checkpoints.
        defaults["decoupled_weight_decay"] = switch(self._name, "adam_w_mode", adam_w_mode)
        super().__init__(params, defaults, **options)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "adam_w_mode" in param_group:
            mode = param_group.pop("adam_w_mode")
            param_group["decoupled_weight_decay"] = switch(self._name, "adam_w_mode", mode)
        super().add_param_group(param_group)


class _AdamWFamily(_AdamFamily):
    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        return {**theirs, "decoupled_weight_decay": True}  # as torch's class does on loading


class FusedAdamW(FusedOptimizer):
    """`torch.optim.AdamW`, with its arguments and defaults, on the kernels of `FusedAdam`.

    As with torch's class, GradScaler unscales the gradients and skips steps unless `fused=True`.
    `master_weights` and `max_grad_norm` imply that, as they do both in the kernel.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdamW([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.8990, 0.8990])
    """

    _family = _AdamWFamily("adam", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        # FusedAdam's keys, so that each loads the other's distributed checkpoints.
        defaults.update(bias_correction=True, amsgrad=amsgrad, set_grad_none=True)
        if options.get("fused") is None:
            options["fused"] = bool(options.get("master_weights") or options.get("max_grad_norm"))
        super().__init__(params, {**defaults, "decoupled_weight_decay": True}, **options)


class SwappedAdam(FusedAdam):
    """`FusedAdam` with a `swap_dir`.

    >>> import tempfile
    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> with SwappedAdam([p], lr=0.1, swap_dir=tempfile.gettempdir()) as optimizer:
    ...     p.sum().backward()
    ...     optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        *arguments: Any,
        swap_dir: PathArgument,
        buffer_bytes: int = 128 << 20,
        **options: Any,
    ) -> None:
        swap_dir = encoded_path(self._name, "swap_dir", swap_dir)
        super().__init__(
            params, *arguments, swap_dir=swap_dir, buffer_bytes=buffer_bytes, **options
        )


class FusedLion(FusedOptimizer):
    """Lion, in one pass over memory::

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    The sign of 0 is 0, and that of NaN is NaN.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedLion([p], lr=0.1)
    >>> p.grad = torch.tensor([5.0, -0.01])
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 1.1000])
    """

    _family = Family("lion")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        weight_decay: Scalar = 0.0,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, set_grad_none=set_grad_none)
        super().__init__(params, defaults, **options)


class _LambFamily(Family):
    def check(self, owner: str, group: Group) -> None:
        if group["amsgrad"]:
            refuse(owner, "amsgrad", "False (LAMB has no AMSGrad)", group["amsgrad"])


class FusedLamb(FusedOptimizer):
    """DeepSpeed's variant of LAMB. With Adam's `m`, `v`, `c1` and `c2`, for each tensor::

        u = m / (sqrt(v) + eps) + weight_decay * p
        r = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if a norm is 0
        p -= lr * sqrt(c2) / c1 * r * u

    `eps_inside_sqrt` divides by `sqrt(v + eps)` instead.

    >>> p = torch.nn.Parameter(torch.full((2,), 4.0))
    >>> optimizer = FusedLamb([p], lr=0.1, bias_correction=False)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([3.6000, 3.6000])
    """

    _family = _LambFamily("lamb")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: Scalar = 0.0,
        max_grad_norm: float | None = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(bias_correction=bias_correction, eps_inside_sqrt=eps_inside_sqrt)
        defaults.update(max_coeff=max_coeff, min_coeff=min_coeff, amsgrad=amsgrad)
        super().__init__(params, defaults, max_grad_norm=max_grad_norm, **options)

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio of each parameter that had a gradient in the last step, in order."""
        return self._reports.of_stepped_params()


class _SgdFamily(Family):
    has_counts = False

    def rule_of_group(self, group: Group) -> Rule:
        momentum = group["momentum"]
        return (
            self.rules[1] if isinstance(momentum, torch.Tensor) or momentum != 0 else self.rules[0]
        )


class FusedSGD(FusedOptimizer):
    """torch's SGD, in one pass over memory. With `d = g + weight_decay * p`::

        b = momentum * b + (1 - dampening) * d, or d in the first step
        p -= lr * (d + momentum * b if nesterov else b)

    Without momentum it keeps no `b`.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedSGD([p], lr=0.1, momentum=0.5)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.7500, 0.7500])
    """

    _family = _SgdFamily("plain_sgd", "sgd")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: Scalar = 0,
        dampening: Scalar = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        if switch(self._name, "nesterov", nesterov) and (momentum == 0 or dampening != 0):
            got = f"momentum={momentum} and dampening={dampening}"
            refuse(self._name, "nesterov", "a momentum and no dampening beside it", got)
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, {**defaults, "nesterov": nesterov}, **options)


class _AdagradFamily(Family):
    def first_value(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def check(self, owner: str, group: Group) -> None:
        name = "initial_accumulator_value"
        check_number(owner, name, group[name], NON_NEGATIVE)


class FusedAdagrad(FusedOptimizer):
    """torch's Adagrad, in one pass over memory. With `d = g + weight_decay * p`::

        sum += d * d
        p -= lr / (1 + (step - 1) * lr_decay) * d / (sqrt(sum) + eps)

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdagrad([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _family = _AdagradFamily("adagrad")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: Scalar = 0,
        weight_decay: Scalar = 0,
        initial_accumulator_value: float = 0,
        eps: Scalar = 1e-10,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        defaults["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, defaults, **options)

    def state_dict(self) -> dict[str, Any]:
        """With a state for every parameter that can be trained, as torch's class demands."""
        with self._lock:
            self._create_all_state()
            return super().state_dict()
