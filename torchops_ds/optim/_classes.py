"""The classes. Each has a constructor, and names its rules in _rules/rule_sets.py."""

from typing import Any

from torch.optim.optimizer import ParamsT

from .._checks import refuse, switch
from .._rules import rule_sets
from .._rules.adafactor import AdafactorRules
from .._step import upkeep
from .._torch.callers import is_accelerate_placing_state, is_within_distributed_checkpoint
from .._values import Group, Scalar, from_text
from ..swap._arguments import PathArgument, encoded_path
from ._average import FusedEMA
from ._base import FusedOptimizer
from ._elementwise import ElementwiseOptimizer, State
from ._functional import functional
from ._muon import FusedMuon
from ._without_schedule import FusedAdamWScheduleFree, FusedProdigy

__all__ = [
    "AdamW8bit",
    "ElementwiseOptimizer",
    "FusedAdafactor",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedAdamWScheduleFree",
    "FusedEMA",
    "FusedLamb",
    "FusedLion",
    "FusedMuon",
    "FusedProdigy",
    "FusedSGD",
    "State",
    "SwappedAdam",
    "functional",
]


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay, in one pass over memory.

    With `c1 = 1 - beta1**step` and `c2 = 1 - beta2**step` (both 1 without `bias_correction`)::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= lr * (weight_decay * p + (m / c1) / (sqrt(v / c2) + eps))

    It has DeepSpeed's constructor. For torch's, see FusedAdamW.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, eps, weight_decay: as in the formula. Each may be a one-element tensor.
        adam_w_mode: False adds `weight_decay * p` to `g` instead.
        amsgrad: divide by the largest `v` so far.
        set_grad_none: what `zero_grad()` does by default.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdam([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _rule_set = rule_sets.AdamRules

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
        defaults["decoupled_weight_decay"] = switch(type(self).__name__, "adam_w_mode", adam_w_mode)
        super().__init__(params, defaults, **options)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "adam_w_mode" in param_group:
            mode = from_text(param_group.pop("adam_w_mode"))
            param_group["decoupled_weight_decay"] = switch(type(self).__name__, "adam_w_mode", mode)
        super().add_param_group(param_group)


class FusedAdamW(FusedOptimizer):
    """`torch.optim.AdamW`, with its arguments and defaults, on the kernels of `FusedAdam`.

    As with torch's class, GradScaler unscales the gradients and skips steps unless `fused=True`.
    `master_weights` and `max_grad_norm` imply that, as they do both in the kernel.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, eps, weight_decay, amsgrad: as for torch's class.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdamW([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.8990, 0.8990])
    """

    _rule_set = rule_sets.AdamWRules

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
        defaults = _as_torchs_adamw(lr, betas, eps, weight_decay, amsgrad, options)
        super().__init__(params, defaults, **options)


def _as_torchs_adamw(
    lr: Scalar, betas: Any, eps: Scalar, weight_decay: Scalar, amsgrad: bool, options: Group
) -> Group:
    """The defaults of its groups. It also gives `options` the `fused` that torch's class has."""
    if options.get("fused") is None:
        options["fused"] = bool(options.get("master_weights") or options.get("max_grad_norm"))
    defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
    # FusedAdam's keys, so that each loads the other's distributed checkpoints.
    defaults.update(bias_correction=True, amsgrad=amsgrad, set_grad_none=True)
    return {**defaults, "decoupled_weight_decay": True}


class AdamW8bit(FusedOptimizer):
    """Takes the place of bitsandbytes' class of this name, and loads its checkpoints.

    It is `FusedAdamW` with `state_dtype=torch.int8`, and with float32 state for small tensors.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, eps, weight_decay, amsgrad: as for torch's AdamW.
        optim_bits: 32 or 8. As in bitsandbytes, the state has 8 bits either way.
        args: must be None.
        min_8bit_size: a parameter with fewer elements keeps float32 state.
        is_paged: must be False. To keep the state on the host, pass `cpu_offload=True`.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(4096))
    >>> optimizer = AdamW8bit([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[p]["exp_avg_codes"].dtype
    torch.int8
    """

    _rule_set = rule_sets.AdamW8bitRules

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        limits: dict[str, tuple[Any, tuple[Any, ...], str]] = {
            "optim_bits": (optim_bits, (32, 8), "for float state, use FusedAdamW"),
            "args": (args, (None,), "pass each setting as a keyword"),
            "is_paged": (is_paged, (False,), "pass cpu_offload=True instead"),
            # Older releases of bitsandbytes have these two.
            "percentile_clipping": (
                options.pop("percentile_clipping", 100),
                (100,),
                "clip with max_grad_norm instead",
            ),
            "block_wise": (options.pop("block_wise", True), (True,), "our state is always so"),
        }
        for name, (value, allowed, way_out) in limits.items():
            if value not in allowed:
                expected = f"{' or '.join(map(str, allowed))} ({way_out})"
                refuse(type(self).__name__, name, expected, repr(value))
        defaults = _as_torchs_adamw(lr, betas, eps, weight_decay, amsgrad, options)
        options.setdefault("state_dtype", "int8")
        super().__init__(params, {**defaults, "min_8bit_size": min_8bit_size}, **options)


class SwappedAdam(FusedAdam):
    """`FusedAdam` that keeps its state in a file.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        swap_dir: the folder for that file.
        buffer_bytes: the most memory for state on its way to and from it.
        *arguments, **options: FusedAdam's.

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
        swap_dir = encoded_path(type(self).__name__, "swap_dir", swap_dir)
        super().__init__(
            params, *arguments, swap_dir=swap_dir, buffer_bytes=buffer_bytes, **options
        )


class FusedLion(FusedOptimizer):
    """Lion, in one pass over memory::

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    The sign of 0 is 0, and that of NaN is NaN.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, weight_decay: as in the formula. Each may be a one-element tensor.
        set_grad_none: what `zero_grad()` does by default.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedLion([p], lr=0.1)
    >>> p.grad = torch.tensor([5.0, -0.01])
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 1.1000])
    """

    _rule_set = rule_sets.LionRules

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


class FusedLamb(FusedOptimizer):
    """DeepSpeed's variant of LAMB. With Adam's `m`, `v`, `c1` and `c2`, for each tensor::

        u = m / (sqrt(v) + eps) + weight_decay * p
        r = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if a norm is 0
        p -= lr * sqrt(c2) / c1 * r * u

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, betas, eps, weight_decay, max_coeff, min_coeff: as in the formula.
        bias_correction: False makes `c1` and `c2` 1.
        eps_inside_sqrt: divide by `sqrt(v + eps)` instead.
        amsgrad: must be False.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.full((2,), 4.0))
    >>> optimizer = FusedLamb([p], lr=0.1, bias_correction=False)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([3.6000, 3.6000])
    """

    _rule_set = rule_sets.LambRules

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
        """The trust ratio of each parameter that had a gradient in the last step, in order.

        >>> p = torch.nn.Parameter(torch.full((2,), 400.0))
        >>> optimizer = FusedLamb([p])
        >>> p.sum().backward()
        >>> optimizer.step()
        >>> optimizer.get_lamb_coeffs()
        [10.0]
        """
        return self._context.reports.of_stepped_params()


class FusedSGD(FusedOptimizer):
    """torch's SGD, in one pass over memory. With `d = g + weight_decay * p`::

        b = momentum * b + (1 - dampening) * d, or d in the first step
        p -= lr * (d + momentum * b if nesterov else b)

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, momentum, dampening, weight_decay, nesterov: as for torch's class. Without momentum it
            keeps no `b`.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedSGD([p], lr=0.1, momentum=0.5)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.7500, 0.7500])
    """

    _rule_set = rule_sets.SgdRules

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
        if switch(type(self).__name__, "nesterov", nesterov) and (momentum == 0 or dampening != 0):
            got = f"momentum={momentum} and dampening={dampening}"
            refuse(type(self).__name__, "nesterov", "a momentum and no dampening beside it", got)
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, {**defaults, "nesterov": nesterov}, **options)


class FusedAdafactor(FusedOptimizer):
    """Adafactor, which keeps a variance for each row and column, and not for each element.

    With its defaults it is torch's. With `scale_parameter=False, relative_step=False` it is
    transformers'. Where `v` is the variance that the rows and columns estimate::

        u = g / sqrt(v)
        u = rate * scale * u / max(1, rms(u) / d)
        p -= lr * weight_decay * p + u

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, weight_decay, d: as in the formula. Each may be a one-element tensor.
        beta2_decay: a step's squares count `step**beta2_decay` in the variance.
        eps: the first keeps `v` from 0; None chooses it. The second is the least `scale`.
        scale_parameter: `scale` is the root mean square of the parameter. False makes it 1.
        relative_step: `rate` is `min(lr, 1 / sqrt(step))`. False makes it `lr`.
        beta1: with a number, a moving average of `u` takes its place. `state_dtype` is for that.
        **options: those of every class. See FusedOptimizer. It also takes transformers' names
            `decay_rate` and `clip_threshold`, and `warmup_init=False`.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdafactor([p], lr=0.1, scale_parameter=False, relative_step=False)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _rule_set = AdafactorRules

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        beta2_decay: Scalar = -0.8,
        eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
        d: Scalar = 1.0,
        weight_decay: Scalar = 0.0,
        *,
        scale_parameter: bool = True,
        relative_step: bool = True,
        beta1: Scalar | None = None,
        **options: Any,
    ) -> None:
        if switch(type(self).__name__, "warmup_init", options.pop("warmup_init", False)):
            refuse(type(self).__name__, "warmup_init", "False (warm up with a scheduler)", True)
        beta2_decay, d = options.pop("decay_rate", beta2_decay), options.pop("clip_threshold", d)
        defaults: Group = dict(lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, beta1=beta1)
        defaults.update(scale_parameter=scale_parameter, relative_step=relative_step)
        super().__init__(params, {**defaults, "weight_decay": weight_decay}, **options)


class FusedAdagrad(FusedOptimizer):
    """torch's Adagrad, in one pass over memory. With `d = g + weight_decay * p`::

        sum += d * d
        p -= lr / (1 + (step - 1) * lr_decay) * d / (sqrt(sum) + eps)

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr, lr_decay, weight_decay, eps: as in the formula. Each may be a one-element tensor.
        initial_accumulator_value: the value that `sum` starts at.
        **options: those of every class. See FusedOptimizer.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = FusedAdagrad([p], lr=0.1)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _rule_set = rule_sets.AdagradRules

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
        # Torch's class demands a state for every parameter that can be trained.
        # One rank alone may ask, so it draws nothing, unless a load will be read into the result.
        context = self._context
        with context.lock:
            if not is_accelerate_placing_state():  # it may yet shard the parameters
                upkeep.create_state(context, context.trained(), is_within_distributed_checkpoint())
            return super().state_dict()
