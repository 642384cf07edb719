"""The rules of csrc/ops/rules/, on a piece of a tensor, under the names that they declare."""

import math
from typing import Any

import torch

from .._checks import refuse
from .factors import direction
from .scalars import Scalar, Scalars
from .values import Values


def _bias_correction(s: Scalars, one_minus_beta: Scalar, count: Scalar) -> Scalar:
    return correction(one_minus_beta, count) if s.bias_correction else 1.0


def correction(one_minus_beta: Scalar, count: Scalar) -> Scalar:
    """1 - beta**count, in a form that keeps its precision in float32."""
    if isinstance(one_minus_beta, torch.Tensor):
        return -torch.expm1(torch.log1p(-one_minus_beta) * count)
    if isinstance(count, torch.Tensor):
        logarithm = math.log1p(-one_minus_beta) if one_minus_beta < 1 else -math.inf
        return -torch.expm1(logarithm * count)
    return 1 - (1 - one_minus_beta) ** count


def _moments(t: Values, s: Scalars, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean, variance, *_ = t.states()
    mean = s.beta1 * mean + s.one_minus_beta1 * grad
    return mean, s.beta2 * variance + s.one_minus_beta2 * grad * grad


def _decayed(t: Values, s: Scalars, weight: torch.Tensor) -> torch.Tensor:
    """The gradient with L2 decay."""
    return t.grad() if s.adam_w_mode else t.grad() + s.weight_decay * weight


def _movement(t: Values, s: Scalars, mean: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    step_size = s.lr / _bias_correction(s, s.one_minus_beta1, t.count)
    root_correction = _bias_correction(s, s.one_minus_beta2, t.count) ** -0.5
    return step_size * (mean / (variance.sqrt() * root_correction + t.safe_eps(s.eps)))


def _shrink(s: Scalars) -> Scalar:
    return s.lr * s.weight_decay if s.adam_w_mode else 0


def adam(t: Values, s: Scalars) -> None:
    weight = t.weight()
    moments = _moments(t, s, _decayed(t, s, weight))
    t.store_states(*moments)
    t.store_weight(weight - (_shrink(s) * weight + _movement(t, s, *moments)))


def amsgrad(t: Values, s: Scalars) -> None:
    weight = t.weight()
    mean, variance = _moments(t, s, _decayed(t, s, weight))
    largest = t.states()[2].maximum(variance)
    t.store_states(mean, variance, largest)
    t.store_weight(weight - (_shrink(s) * weight + _movement(t, s, mean, largest)))


def adam_rollback(t: Values, s: Scalars) -> None:
    if not all(
        tensor.isfinite().all()
        for tensor in (t.operands.grad, t.operands.weight, *t.operands.state)
    ):
        expected = "finite values (a step that met inf or NaN cannot be undone)"
        refuse("adam_rollback", "grad, param and moments", expected, "inf or NaN")
    mean, variance = t.states()
    weight = (t.weight() + _movement(t, s, mean, variance)) / (1 - _shrink(s))
    if t.count == 1:
        t.store_states(torch.zeros_like(weight), torch.zeros_like(weight))
    else:
        grad = _decayed(t, s, weight)
        t.store_states(
            (mean - s.one_minus_beta1 * grad) / s.beta1,
            ((variance - s.one_minus_beta2 * grad * grad) / s.beta2).clamp(min=0),
        )
    t.store_weight(weight)


def lion(t: Values, s: Scalars) -> None:
    weight, grad, (mean,) = t.weight(), t.grad(), t.states()
    blend = s.beta1 * mean + s.one_minus_beta1 * grad
    sign = torch.where(blend == blend, blend.sign(), blend)  # torch's sign of NaN is 0
    t.store_states(s.beta2 * mean + s.one_minus_beta2 * grad)
    t.store_weight(weight - s.lr * (sign + s.weight_decay * weight))


def _lamb_direction(
    t: Values, s: Scalars, states: list[torch.Tensor], weight: torch.Tensor
) -> torch.Tensor:
    mean, variance = (state.to(weight.dtype) for state in states)
    inside, outside = (s.eps, 0.0) if s.eps_inside_sqrt else (0.0, s.eps)
    denominator = (variance + inside).sqrt() + t.safe_eps(outside)
    return mean / denominator + s.weight_decay * weight


def lamb_sums(t: Values, s: Scalars) -> torch.Tensor:
    """Advance the moments; return the squared norms of the weight and of the direction."""
    t.store_states(*(moments := _moments(t, s, t.grad())))
    states, weight = t.as_stored(*moments), t.weight()
    return torch.stack([(x * x).sum() for x in (weight, _lamb_direction(t, s, states, weight))])


def lamb(t: Values, s: Scalars, sums: torch.Tensor) -> torch.Tensor:
    """Move the weight; return the trust ratio."""
    weight_norm, direction_norm = sums.sqrt().unbind()
    ratio = (weight_norm / direction_norm).clamp(s.min_coeff, s.max_coeff)
    ratio = torch.where((weight_norm == 0) | (direction_norm == 0), 1.0, ratio)
    root = _bias_correction(s, s.one_minus_beta2, t.count) ** 0.5
    factor = root / _bias_correction(s, s.one_minus_beta1, t.count)
    weight = t.weight()
    t.store_weight(weight - s.lr * factor * ratio * _lamb_direction(t, s, t.states(), weight))
    return ratio


def plain_sgd(t: Values, s: Scalars) -> None:
    weight = t.weight()
    t.store_weight(weight - s.lr * _decayed(t, s, weight))


def cautious_sgd(t: Values, s: Scalars) -> None:
    weight, grad = t.weight(), t.grad()
    decay = torch.where(weight.sign() * grad < 0, 0, s.weight_decay * weight)
    t.store_weight(weight - s.lr * (grad + decay))


def sgd(t: Values, s: Scalars) -> None:
    weight, (buffer,) = t.weight(), t.states()
    grad, starts = _decayed(t, s, weight), (t.count == 1) | (s.momentum == 0)
    buffer = torch.where(starts, grad, s.momentum * buffer + s.one_minus_dampening * grad)
    t.store_states(buffer)
    t.store_weight(weight - s.lr * (grad + s.momentum * buffer if s.nesterov else buffer))


def adagrad(t: Values, s: Scalars) -> None:
    weight, (total,) = t.weight(), t.states()
    grad = _decayed(t, s, weight)
    total = total + grad * grad
    t.store_states(total)
    step_size = s.lr / (1 + (t.count - 1) * s.lr_decay)
    t.store_weight(weight - step_size * grad / (total.sqrt() + t.safe_eps(s.eps)))


def muon_direction(t: Values, s: Scalars) -> None:
    share, (buffer,) = s.one_minus_momentum * t.grad(), t.states()
    buffer = s.momentum * buffer + share
    t.store_states(buffer)
    t.store_weight(s.momentum * buffer + share if s.nesterov else buffer)


def adafactor_sums(t: Values, s: Scalars) -> torch.Tensor:
    """The squared norms of the weight and of the direction."""
    return torch.stack([(x * x).sum() for x in (t.weight(), direction(t))])


def adafactor(t: Values, s: Scalars, sums: torch.Tensor) -> torch.Tensor:
    """Move the weight; return the step size. With a state, that is the momentum."""
    size, excess = (
        (sums / (t.whole.numel if t.whole else t.operands.weight.numel())).sqrt().unbind()
    )
    rate = t.count.rsqrt().clamp(max=s.lr) if s.relative_step else s.lr
    scale = torch.where(size > s.eps2, size, s.eps2) if s.scale_parameter else 1
    step_size = rate * scale / torch.where(excess > s.d, excess / s.d, 1)
    weight, movement = t.weight(), step_size * direction(t)
    for mean in t.states():
        t.store_states(movement := s.beta1 * mean + s.one_minus_beta1 * movement)
    t.store_weight(weight - (s.lr * s.weight_decay * weight + movement))
    return step_size


adafactor_momentum, adafactor_momentum_sums = adafactor, adafactor_sums


def average(t: Values, s: Scalars) -> None:
    weight = t.weight()
    t.store_weight(weight + s.lr * (t.grad() - weight))


def prodigy_sums(t: Values, s: Scalars) -> torch.Tensor:
    """Advance s; return the sums of grad * (p0 - weight) and of |s|."""
    weight, (total, start) = t.weight(), t.states()
    grad = _decayed(t, s, weight)
    t.store_states(s.beta3 * total + s.lr * grad, None)
    return torch.stack([(grad * (start - weight)).sum(), t.states()[0].abs().sum()])


def averaging_weight(s: Scalars) -> tuple[Scalar, Scalar, Scalar]:
    """Of Schedule-Free's step after `s.k`: its rate, the largest so far, and its weight."""
    step = s.k + 1
    lr = s.lr * step / _larger(step, s.warmup_steps)
    lr_max = _larger(lr, s.lr_max)
    return lr, lr_max, step**s.r * lr_max**s.weight_lr_power


def _larger(a: Any, b: Any) -> Scalar:
    if isinstance(a, torch.Tensor):
        return a.clamp(min=b)
    return b.clamp(min=a) if isinstance(b, torch.Tensor) else max(a, b)


def schedule_free(t: Values, s: Scalars) -> None:
    lr, _, own = averaging_weight(s)
    share = own / (s.weight_sum + own + (own == 0))
    weight, grad, (offset, variance) = t.weight(), t.grad(), t.states()
    variance = s.beta2 * variance + s.one_minus_beta2 * grad * grad
    root_correction = correction(s.one_minus_beta2, s.k + 1) ** -0.5
    u = grad / (variance.sqrt() * root_correction + t.safe_eps(s.eps)) + s.weight_decay * weight
    kept = s.beta1 * (1 - share)
    pull = share * offset
    t.store_states(offset - (pull + lr * kept * u), variance)
    t.store_weight(weight + (pull - lr * (1 - kept) * u))
