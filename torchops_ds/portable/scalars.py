"""The scalars of a call, for kernels in Python that must not wait for the device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._checks import RATE
from .._declarations import Input

Scalar = float | torch.Tensor
"""A number that the host knows, or a 0-dim tensor whose value it must not wait for."""

_ONE_MINUS = "one_minus_"


def _effective_rate(lr: Scalar) -> Scalar:
    if isinstance(lr, torch.Tensor):
        return torch.where(lr >= RATE.low, lr.clamp(min=0), lr)
    return max(lr, 0.0)


def _shrink_for(grad_scale: Scalar) -> Scalar:
    """Note [Large loss scales] in csrc/ops/common/rule.h."""
    if isinstance(grad_scale, torch.Tensor):
        return torch.exp2(-grad_scale.log2().floor().clamp(0, 126))
    return 2.0 ** -min(max(math.frexp(grad_scale)[1] - 1, 0), 126)


class Scalars:
    """The scalars of a call. Only float64 tensors make them float64, which a device may lack.

    The rule's inputs are attributes. `one_minus_beta1` and the like are exact where `1 - beta1` in
    float32 would not be. With `is_traced`, even a tensor on the CPU is not read.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
        is_traced: bool = False,
    ) -> None:
        self._values, self._device, self._dtype = values, device, dtype
        self._is_traced = is_traced
        self.lr = _effective_rate(self._number("lr", 0.0))
        scale = self._number("grad_scale", 1.0)
        self.grad_shrink = _shrink_for(scale)
        self.grad_factor = (-1 if values.get("maximize") else 1) / (scale * self.grad_shrink)
        self.skip = self._number("found_inf", 0.0) != 0
        if limit := values.get("max_grad_norm"):
            norm = self._number("grad_norm", 0.0)
            clip = limit / (norm + 1e-6)
            limited = clip.clamp(max=1) if isinstance(clip, torch.Tensor) else min(clip, 1)
            self.grad_factor = self.grad_factor * limited
            self.skip = self.skip | (norm - norm != 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_ONE_MINUS):
            return vars(self).setdefault(name, 1 - getattr(self, name.removeprefix(_ONE_MINUS)))
        return vars(self).setdefault(name, self._number(name, None))

    def _number(self, name: str, default: float | None) -> Any:
        value = self._values.get(name)
        if not isinstance(value, torch.Tensor):
            return default if value is None else value
        if value.is_cpu and not self._is_traced:
            return float(value)
        return value.reshape(()).to(self._device, torch.promote_types(value.dtype, self._dtype))

    def unless_skipped(self, new: torch.Tensor, old: torch.Tensor | float) -> torch.Tensor:
        if isinstance(self.skip, torch.Tensor):
            return torch.where(self.skip, old, new)
        if not self.skip:
            return new
        return old if isinstance(old, torch.Tensor) else torch.full_like(new, old)


class TensorScalars(Scalars):
    """The same values for a compiled graph, with a tensor for each number."""

    def __init__(
        self, source: Scalars, inputs: Sequence[Input], tensor: Callable[[Scalar], torch.Tensor]
    ) -> None:
        self.skip = source.skip
        numbers = ["grad_shrink", "grad_factor"]
        for each in inputs:
            if each.kind == "flag":
                setattr(self, each.name, bool(getattr(source, each.name)))
            else:
                numbers += [each.name, _ONE_MINUS + each.name]
        vars(self).update({name: tensor(getattr(source, name)) for name in numbers})

    def __getattr__(self, name: str) -> None:
        """A rule may ask for a flag that only another has."""
        if name.startswith("_"):
            raise AttributeError(name)
