"""Each rule in float64, under its declared name, straight from its formula. No kernel shares it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

States = Sequence[Tensor]


@dataclass(frozen=True)
class Hyperparameters:
    lr: float = 1e-2
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-6
    weight_decay: float = 0.1
    bias_correction: bool = True
    adam_w_mode: bool = True
    eps_inside_sqrt: bool = False
    max_coeff: float = 10.0
    min_coeff: float = 0.01
    momentum: float = 0.8
    dampening: float = 0.3
    nesterov: bool = False
    lr_decay: float = 0.2
    beta2_decay: float = -0.7
    eps1: float = 0.05
    eps2: float = 0.2
    d: float = 0.9
    scale_parameter: bool = True
    relative_step: bool = True
    default_eps1: bool = False
    beta3: float = 0.96
    k: float = 2.0
    lr_max: float = 0.05
    weight_sum: float = 0.02
    warmup_steps: float = 0.0
    r: float = 0.0
    weight_lr_power: float = 2.0
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    """Three for all steps, or three for each."""
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    matrices: str | None = None
    row_splits: tuple[int, ...] | None = None
    normuon_beta: float | None = None
    cautious_decay: bool = False

    def corrections(self, step: float) -> tuple[float, float]:
        return (1 - self.beta1**step, 1 - self.beta2**step) if self.bias_correction else (1, 1)


class Result(NamedTuple):
    param: Tensor
    states: States
    report: float = 1.0
    margin: Tensor | float = math.inf
    """The relative error in the inputs that would move the weight by up to 2 lr more."""


def exact(tensor: Tensor) -> Tensor:
    """A float64 copy on the CPU."""
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _moments(g: Tensor, states: States, h: Hyperparameters) -> list[Tensor]:
    return [h.beta1 * states[0] + (1 - h.beta1) * g, h.beta2 * states[1] + (1 - h.beta2) * g**2]


def adam(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    """With a third state, it is AMSGrad."""
    if h.adam_w_mode:
        p = p * (1 - h.lr * h.weight_decay)
    else:
        g = g + h.weight_decay * p
    new = _moments(g, states, h)
    new += [largest.maximum(new[1]) for largest in states[2:]]
    c1, c2 = h.corrections(step)
    return Result(p - h.lr * (new[0] / c1) / ((new[-1] / c2).sqrt() + h.eps), new)


amsgrad = adam


def lion(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    (m,) = states
    blend = h.beta1 * m + (1 - h.beta1) * g
    sign = blend.sign().masked_fill(blend.isnan(), math.nan)
    moved = p - h.lr * (sign + h.weight_decay * p)
    return Result(moved, [h.beta2 * m + (1 - h.beta2) * g], margin=(blend / m).abs())


def lamb(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    new = _moments(g, states, h)
    return lamb_finish(p, new, step, h, lamb_norms(p, new, h))


def _lamb_direction(p: Tensor, states: States, h: Hyperparameters) -> Tensor:
    m, v = states
    return m / ((v + h.eps).sqrt() if h.eps_inside_sqrt else v.sqrt() + h.eps) + h.weight_decay * p


def lamb_norms(p: Tensor, states: States, h: Hyperparameters) -> list[float]:
    return [norm([p]), norm([_lamb_direction(p, states, h)])]


def lamb_finish(
    p: Tensor, states: States, step: float, h: Hyperparameters, norms: Sequence[float]
) -> Result:
    """The second half of `lamb`, from the new moments and the two norms."""
    ratio = min(max(norms[0] / norms[1], h.min_coeff), h.max_coeff) if all(norms) else 1.0
    c1, c2 = h.corrections(step)
    return Result(
        p - h.lr * math.sqrt(c2) / c1 * ratio * _lamb_direction(p, states, h), states, ratio
    )


def plain_sgd(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    return Result(p - h.lr * (g + h.weight_decay * p), [])


def cautious_sgd(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    return Result(p - h.lr * (g + h.weight_decay * p * (g * p >= 0)), [])


def sgd(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    g = g + h.weight_decay * p
    b = h.momentum * states[0] + (1 - h.dampening) * g if step > 1 and h.momentum else g
    return Result(p - h.lr * (g + h.momentum * b if h.nesterov else b), [b])


def adagrad(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    g = g + h.weight_decay * p
    total = states[0] + g**2
    return Result(p - h.lr / (1 + (step - 1) * h.lr_decay) * g / (total.sqrt() + h.eps), [total])


def average(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    return Result((1 - h.lr) * p + h.lr * g, [])


def prodigy_sums(p: Tensor, g: Tensor, states: States, h: Hyperparameters) -> tuple[Tensor, Tensor]:
    """The new s, and the terms of the numerator."""
    s, p0 = states
    g = g + h.weight_decay * p
    return h.beta3 * s + h.lr * g, g * (p0 - p)


def schedule_free(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    """By the paper's three points. The weight is y, and the first state is z - y."""
    z, v, step = p + states[0], h.beta2 * states[1] + (1 - h.beta2) * g**2, h.k + 1
    lr = h.lr * min(1, step / h.warmup_steps) if h.warmup_steps else h.lr
    weight = step**h.r * max(lr, h.lr_max) ** h.weight_lr_power
    c = weight / (h.weight_sum + weight) if weight else 0
    beta1_x = p - (1 - h.beta1) * z  # which stays finite at a beta1 of 0
    z = z - lr * (g / ((v / (1 - h.beta2**step)).sqrt() + h.eps) + h.weight_decay * p)
    y = (1 - c) * beta1_x + c * h.beta1 * z + (1 - h.beta1) * z
    return Result(y, [z - y, v])


def adafactor_eps1(h: Hyperparameters, dtype: torch.dtype) -> float:
    """`dtype` is that of the statistics."""
    return h.eps1 if not h.default_eps1 else torch.finfo(dtype).eps if h.relative_step else 1e-30


def adafactor_statistics(
    g: Tensor, statistics: States, step: float, h: Hyperparameters, eps1: float
) -> tuple[States, Tensor]:
    """The new statistics, and the variance that they estimate."""
    squares, taken = g**2 + (0 if h.relative_step else eps1), step**h.beta2_decay
    if not g.numel():
        return statistics, squares
    if g.dim() < 2:
        return [variance := (1 - taken) * statistics[0] + taken * squares], variance
    rows, columns = (
        (1 - taken) * old + taken * squares.mean(dim, keepdim=True)
        for old, dim in zip(statistics, (-1, -2), strict=True)
    )
    mean = rows.mean(-2, keepdim=True).clamp(min=eps1 if h.relative_step else 0)
    return [rows, columns], rows @ columns / mean


def adafactor_direction(g: Tensor, variance: Tensor, h: Hyperparameters, eps1: float) -> Tensor:
    return g / variance.clamp(min=max(eps1**2 * h.relative_step, 1e-300)).sqrt()


def adafactor(
    p: Tensor, u: Tensor, states: States, step: float, h: Hyperparameters, norms: Sequence[float]
) -> Result:
    """From the direction, and the norms of the weight and of that. A state is the momentum."""
    size, excess = (each / math.sqrt(max(p.numel(), 1)) for each in norms)
    step_size = min(h.lr, step**-0.5) if h.relative_step else h.lr
    step_size *= (max(h.eps2, size) if h.scale_parameter else 1) / max(1, excess / h.d)
    new = [h.beta1 * mean + (1 - h.beta1) * step_size * u for mean in states]
    moved = p * (1 - h.lr * h.weight_decay) - (new[0] if new else step_size * u)
    return Result(moved, new, step_size)


def muon_direction(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    b = h.momentum * states[0] + (1 - h.momentum) * g
    return Result(h.momentum * b + (1 - h.momentum) * g if h.nesterov else b, [b])


def orthogonalized(matrix: Tensor, h: Hyperparameters) -> Tensor:
    """The iteration is a polynomial in the singular values, and here it is taken as one."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / max(norm([matrix]), h.eps)
    for step in range(h.ns_steps):
        a, b, c = h.ns_coefficients[3 * step % len(h.ns_coefficients) :][:3]
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def _as_stack(tensor: Tensor, h: Hyperparameters) -> Tensor:
    """Matrices with a row for each neuron."""
    if h.matrices in ("stacked", "stacked_transposed"):
        stack = tensor.reshape(-1, *tensor.shape[-2:])
        return stack if h.matrices == "stacked" else stack.mT
    return (tensor.T if h.matrices == "transposed" else tensor.flatten(1))[None]


def _muon_update(matrix: Tensor, variance: Tensor, h: Hyperparameters) -> Tensor:
    """For NorMuon it advances `variance` in place."""
    rows, columns = matrix.shape
    squared = {"match_rms_adamw": 0.04 * max(rows, columns), "spectral_unclamped": rows / columns}
    factor = math.sqrt(squared.get(h.adjust_lr_fn or "original", max(1, rows / columns)))
    update = factor * orthogonalized(matrix, h)
    if h.normuon_beta is None:
        return update
    variance.lerp_(update.square().mean(1, keepdim=True), 1 - h.normuon_beta)
    evened = update / (variance.sqrt() + 1e-10)
    return evened * norm([update]) / max(norm([evened]), 1e-300)


def muon(p: Tensor, g: Tensor, states: States, step: float, h: Hyperparameters) -> Result:
    """NorMuon has its variances for a second state."""
    direction, (momentum,), *_ = muon_direction(p, g, states, step, h)
    kept = [each.clone() for each in states[1:2] if h.normuon_beta is not None]
    if not p.numel() or direction.isnan().any():
        return Result(p * math.nan, [momentum, *(each * math.nan for each in kept)])
    stack, update = _as_stack(direction, h), torch.zeros(p.shape, dtype=p.dtype)
    variances = _as_stack(kept[0] if kept else update, h)
    edges = [0, *itertools.accumulate(h.row_splits or [stack.size(1)])]
    for layer, band in itertools.product(range(len(stack)), itertools.pairwise(edges)):
        place = layer, slice(*band)
        _as_stack(update, h)[place] = _muon_update(stack[place], variances[place], h)
    moved = (cautious_sgd if h.cautious_decay else plain_sgd)(p, update, [], step, h).param
    return Result(moved, [momentum, *kept], margin=update.abs() if h.cautious_decay else math.inf)


def norm(tensors: Iterable[Tensor]) -> float:
    return math.sqrt(sum(exact(tensor).square().sum().item() for tensor in tensors))


def clip_factor(grad_norm: float, max_grad_norm: float) -> float:
    return min(1.0, max_grad_norm / (grad_norm + 1e-6))
