"""One table of the optimizer classes, and small things to train with them."""

import functools
import inspect
import io
from typing import ClassVar

import pytest
import torch

from torchops_ds import optim
from torchops_ds._declarations import KERNELS


class Amsgrad(optim.FusedAdam):
    def __init__(self, params, *arguments, **options):
        super().__init__(params, *arguments, **{"amsgrad": True, **options})


class MomentumSGD(optim.FusedSGD):
    def __init__(self, params, *arguments, **options):
        super().__init__(params, *arguments, **{"momentum": 0.8, **options})


class Muon(optim.FusedMuon):
    def __init__(self, params, *arguments, **options):
        super().__init__(params, *arguments, **{"weight_decay": 0.0, "use_muon": True, **options})


class MomentumAdafactor(optim.FusedAdafactor):
    def __init__(self, params, *arguments, **options):
        like_transformers = {"beta1": 0.8, "scale_parameter": False, "relative_step": False}
        super().__init__(params, *arguments, **{**like_transformers, **options})


class Prodigy(optim.FusedProdigy):
    """From a `d0` of 1, the rates that tests give have their usual effect."""

    def __init__(self, params, lr=1e-3, *arguments, **options):
        super().__init__(params, lr, *arguments, **{"d0": 1.0, **options})


class ScheduleFree(optim.FusedAdamWScheduleFree):
    def __init__(self, params, *arguments, **options):
        super().__init__(params, *arguments, **options)
        self.train()


class ElementwiseAdam(optim.ElementwiseOptimizer):
    states: ClassVar = {"exp_avg": optim.State(), "exp_avg_sq": optim.State(never_negative=True)}
    hyperparameters: ClassVar = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
    }

    @staticmethod
    def update(weight, grad, state, step, lr, betas, eps, weight_decay):
        mean = betas[0] * state["exp_avg"] + (1 - betas[0]) * grad
        variance = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad * grad
        # Only in float64 does eager mode round a root as Inductor does.
        wide = variance.double() if variance.device.type != "toy" else variance
        root = wide.sqrt().to(variance.dtype) * (1 - betas[1] ** step) ** -0.5 + eps
        movement = lr / (1 - betas[0] ** step) * (mean / root) + lr * weight_decay * weight
        return weight - movement, {"exp_avg": mean, "exp_avg_sq": variance}


CLASSES = [getattr(optim, name) for name in optim.__all__ if name.startswith("Fused")]
CLASSES.remove(optim.FusedEMA)
_OTHERWISE = (optim.FusedAdamW, optim.FusedSGD, optim.FusedMuon, optim.FusedAdafactor)
_OTHERWISE += (optim.FusedProdigy, optim.FusedAdamWScheduleFree)
OPTIMIZERS = [make for make in CLASSES if make not in _OTHERWISE]
OPTIMIZERS += [
    Amsgrad,
    MomentumSGD,
    Muon,
    MomentumAdafactor,
    ElementwiseAdam,
    Prodigy,
    ScheduleFree,
]
"""One for each rule that keeps state."""


def torchs_class(make):
    """The one with the same formula, and its options for that; None if torch has none."""
    if make in (MomentumAdafactor, ElementwiseAdam):
        return None
    name = next(kind for kind in make.__mro__ if kind in CLASSES).__name__.removeprefix("Fused")
    theirs = getattr(torch.optim, "AdamW" if name == "Adam" else name, None)
    if theirs is None or name == "Muon":  # torch's takes matrices alone
        return None
    keywords, defaults = inspect.signature(theirs).parameters, make([torch.ones(1)]).defaults
    return functools.partial(theirs, **{k: v for k, v in defaults.items() if k in keywords})


LIKE_TORCH = [make for make in [*OPTIMIZERS, optim.FusedSGD] if torchs_class(make)]

MUON_VARIANTS = {"ns_coefficients": "polar_express", "normuon_beta": 0.8, "cautious_decay": True}
SEVEN_BYTES = {"state_dtype": torch.int8, "extra_weight_bits": 8}
MODES = {
    "float32": (torch.float32, {}),
    "float16": (torch.float16, {}),
    "float32_state": (torch.bfloat16, {"state_dtype": torch.float32}),
    "masters": (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
    "seven_bytes": (torch.bfloat16, {**SEVEN_BYTES, "max_grad_norm": 1.0}),
    "extra_bits": (torch.bfloat16, {"extra_weight_bits": 16}),
}
"""The parameters' dtype, and the optimizer's options."""
FLOAT_MODES = [mode for mode, (_, options) in MODES.items() if "extra_weight_bits" not in options]

STEP_IN_BACKWARD = [make for make in OPTIMIZERS if make is not Prodigy]

each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS, ids=lambda make: make.__name__)
each_mode = pytest.mark.parametrize("mode", MODES)


def _in_time(kinds):
    """For costly tests. `make test` takes only a rule of one pass and one of two."""
    quick = (optim.FusedAdam, optim.FusedLamb)
    marked = [pytest.param(k, marks=[] if k in quick else pytest.mark.slow) for k in kinds]
    return pytest.mark.parametrize("kind", marked)


each_optimizer_in_time = _in_time(OPTIMIZERS)
each_with_a_step_in_backward = _in_time(STEP_IN_BACKWARD)
WITH_A_PACKED_STEP = [k for k in OPTIMIZERS if k not in (Muon, ElementwiseAdam, Prodigy)]
each_with_a_packed_step = _in_time(WITH_A_PACKED_STEP)


def ones(device, count=1, dtype=torch.float32, size=5):
    """Parameters of 1 with gradients of 1."""
    params = [torch.ones(size, dtype=dtype, device=device).requires_grad_() for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def parameters(device, dtype=torch.float32):
    """The same values on every call."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in [(9, 37), (70,), (3,), ()]]
    return [torch.nn.Parameter(value.to(dtype).to(device)) for value in values]


def two_groups(params):
    return [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "lr": 0.03}]


def build(make, mode, device, **options):
    dtype, mode_options = MODES[mode]
    return make(two_groups(parameters(device, dtype)), lr=0.01, **{**mode_options, **options})


def rule_of(optimizer, param=None):
    """By default, that of the first parameter."""
    param = params_of(optimizer)[0] if param is None else param
    return optimizer._context.rules.rule_for(optimizer.param_groups[0], param)


def state_names(optimizer, param=None):
    return [spec.name for spec in rule_of(optimizer, param).states]


def state_of(optimizer, param, value):
    """A float state for `param`, with that value in every element."""
    arrays = [each.codecs[torch.float32].arrays[0] for each in rule_of(optimizer, param).states]
    return {each.key: torch.full(each.shape_beside(param.shape), value) for each in arrays}


def accepted(make, **options):
    """Without the hyperparameters that only other rules have."""
    known = make([torch.ones(1)]).defaults
    others = {each.key for rule in KERNELS.values() for each in rule.inputs} - known.keys()
    return {name: value for name, value in options.items() if name not in others}


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def holds_a_gradient(param):
    """Whether `.grad` has memory, unlike None and a stand-in."""
    return type(getattr(param.grad, "_local_tensor", param.grad)) is torch.Tensor


def give_grads(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)


def train(optimizer, seeds, step=None):
    for seed in seeds:
        give_grads(params_of(optimizer), seed)
        (step or optimizer.step)()
    return optimizer


def snapshot(optimizer):
    """Copies of each parameter and its state."""
    return [
        {key: value.detach().clone() for key, value in {"p": p, **optimizer.state[p]}.items()}
        for p in params_of(optimizer)
    ]


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def compiled(function, backend="aot_eager", **options):
    """The function under `fullgraph=True`, and what counts its graphs."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter
