"""Widens a slot's tensors for the rules and narrows the results, without waiting for the device."""

import math

import torch

from ..meta.call import Scalar, Slot
from ..meta.checks import LOWEST_RATE
from ..meta.steps import Step
from . import rounding


def _effective_rate(lr: Scalar) -> Scalar:
    if isinstance(lr, torch.Tensor):
        return torch.where(lr >= LOWEST_RATE, lr.clamp(min=0), lr)
    return max(lr, 0.0)


def _shrink_for(grad_scale: Scalar) -> Scalar:
    """Note [Large loss scales] in csrc/ops/rules/rule.h."""
    if isinstance(grad_scale, torch.Tensor):
        return torch.exp2(-grad_scale.log2().floor().clamp(0, 126))
    return 2.0 ** -min(max(math.frexp(grad_scale)[1] - 1, 0), 126)


class Settings:
    """The scalars of a call. Only float64 tensors make them float64, which a device may lack."""

    def __init__(self, step: Step) -> None:
        dtype = step.call.norm_dtype

        def number(value: Scalar) -> Scalar:
            if not isinstance(value, torch.Tensor):
                return value
            return value.reshape(()).to(torch.promote_types(value.dtype, dtype))

        self.step = step
        self.lr, self.eps = _effective_rate(number(step.lr)), number(step.eps)
        self.beta1, self.beta2 = number(step.beta1), number(step.beta2)
        self.weight_decay = number(step.weight_decay)
        scale = number(step.grad_scale)
        self.grad_shrink = _shrink_for(scale)
        self.grad_factor = (-1 if step.maximize else 1) / (scale * self.grad_shrink)
        self.skip = number(step.found_inf) != 0
        if step.max_grad_norm > 0:
            norm = number(step.grad_norm)
            clip = step.max_grad_norm / (norm + 1e-6)
            limited = clip.clamp(max=1) if isinstance(clip, torch.Tensor) else min(clip, 1)
            self.grad_factor = self.grad_factor * limited
            self.skip = self.skip | (norm - norm != 0)

    def correction(self, beta: Scalar, count: Scalar) -> Scalar:
        """1 - beta**count, in a form that keeps its precision in float32."""
        if not self.step.bias_correction:
            return 1.0
        if isinstance(beta, torch.Tensor):
            return -torch.expm1(beta.log() * count)
        if isinstance(count, torch.Tensor):
            return -torch.expm1((math.log(beta) if beta > 0 else -math.inf) * count)
        return 1 - beta**count

    def unless_skipped(self, new: torch.Tensor, old: torch.Tensor | float) -> torch.Tensor:
        if isinstance(self.skip, torch.Tensor):
            return torch.where(self.skip, old, new)
        if not self.skip:
            return new
        return old if isinstance(old, torch.Tensor) else torch.full_like(new, old)


class Operands:
    def __init__(self, slot: Slot, settings: Settings) -> None:
        self._slot, self._settings = slot, settings
        self._dtype = torch.promote_types(slot.param.dtype, torch.float32)
        self._bits: torch.Tensor | None = None
        self.count: Scalar = settings.step.number
        if slot.step is not None:
            self.count = slot.step.reshape(()).to(self._dtype) + 1

    def weight(self) -> torch.Tensor:
        param, master = self._slot.param, self._slot.master
        if master is None:
            return param.to(self._dtype)
        # Note [Stale masters] in csrc/ops/common/element.h.
        return torch.where(master.to(param.dtype) == param, master, param.to(self._dtype))

    def grad(self) -> torch.Tensor:
        settings = self._settings
        return self._slot.grad.to(self._dtype) * settings.grad_shrink * settings.grad_factor

    def moments(self) -> list[torch.Tensor]:
        return [moment.to(self._dtype) for moment in self._slot.moments]

    def store_moments(self, *values: torch.Tensor) -> None:
        for role, (moment, value) in enumerate(zip(self._slot.moments, values, strict=True)):
            self._store(moment, value, rounding.EXP_AVG + role)

    def store_weight(self, value: torch.Tensor) -> None:
        """The last store of a step: it advances the count."""
        slot = self._slot
        weight, copy = (slot.param, slot.copy) if slot.master is None else (slot.master, slot.param)
        self._store(weight, value, rounding.WEIGHT)
        if copy is not None:
            self._store(copy, weight, None)
        if slot.step is not None:
            self._store(slot.step, slot.step + 1, None)

    def _store(self, target: torch.Tensor, value: torch.Tensor, role: int | None) -> None:
        key = self._slot.rounding_key
        if key is not None and role is not None and target.dtype == torch.bfloat16:
            if self._bits is None:
                self._bits = rounding.draw(self._slot.param, key, torch.as_tensor(self.count))
            value = rounding.round_stochastically(value.float(), self._bits, role)
        target.copy_(self._settings.unless_skipped(value.to(target.dtype), target))
