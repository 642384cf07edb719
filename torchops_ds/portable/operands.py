"""Widens a call's tensors for the rules and narrows the results, without waiting for the device."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._call import Call
from .._checks import NARROW_DTYPES, RATE
from . import encodings, rounding

Scalar = float | torch.Tensor
"""A number that the host knows, or a 0-dim tensor whose value it must not wait for."""

_RUN = 1 << 19
"""The temporaries of a rule take up to some 100 bytes an element."""


def runs_of(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensor.view(-1).split(_RUN) if tensor.is_contiguous() else [tensor]


def _effective_rate(lr: Scalar) -> Scalar:
    if isinstance(lr, torch.Tensor):
        return torch.where(lr >= RATE.low, lr.clamp(min=0), lr)
    return max(lr, 0.0)


def _shrink_for(grad_scale: Scalar) -> Scalar:
    """Note [Large loss scales] in csrc/ops/common/rule.h."""
    if isinstance(grad_scale, torch.Tensor):
        return torch.exp2(-grad_scale.log2().floor().clamp(0, 126))
    return 2.0 ** -min(max(math.frexp(grad_scale)[1] - 1, 0), 126)


class Settings:
    """The scalars of a call. Only float64 tensors make them float64, which a device may lack.

    The rule's inputs are attributes.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self.lr = _effective_rate(self._number("lr", 0.0))
        scale = self._number("grad_scale", 1.0)
        self.grad_shrink = _shrink_for(scale)
        self.grad_factor = (-1 if call.values.get("maximize") else 1) / (scale * self.grad_shrink)
        self.skip = self._number("found_inf", 0.0) != 0
        if limit := call.values.get("max_grad_norm"):
            norm = self._number("grad_norm", 0.0)
            clip = limit / (norm + 1e-6)
            limited = clip.clamp(max=1) if isinstance(clip, torch.Tensor) else min(clip, 1)
            self.grad_factor = self.grad_factor * limited
            self.skip = self.skip | (norm - norm != 0)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, self._number(name, None))

    def _number(self, name: str, default: float | None) -> Any:
        value = self._call.values.get(name)
        if not isinstance(value, torch.Tensor):
            return default if value is None else value
        if value.is_cpu:
            return float(value)
        dtype = torch.promote_types(value.dtype, self._call.sum_dtype)
        return value.reshape(()).to(self._call.device, dtype)

    def unless_skipped(self, new: torch.Tensor, old: torch.Tensor | float) -> torch.Tensor:
        if isinstance(self.skip, torch.Tensor):
            return torch.where(self.skip, old, new)
        if not self.skip:
            return new
        return old if isinstance(old, torch.Tensor) else torch.full_like(new, old)


@dataclass
class Operands:
    """One parameter with its gradient and state."""

    settings: Settings
    param: torch.Tensor
    raw_grad: torch.Tensor
    stored: list[torch.Tensor]
    step: torch.Tensor | None
    master: torch.Tensor | None
    copy: torch.Tensor | None
    rounding_key: int | None
    stochastic: tuple[torch.dtype, ...]
    """The dtypes that are rounded at random."""
    scales: list[torch.Tensor]
    """If the states are codes."""
    fine_codes: bool

    def __post_init__(self) -> None:
        self._dtype = torch.promote_types(self.param.dtype, torch.float32)
        self._bits: torch.Tensor | None = None
        self.count: Any = self.settings.step
        if self.step is not None:
            self.count = self.step.reshape(()).to(self._dtype) + 1

    def in_runs(self) -> Iterator["Operands"]:
        """For a rule that takes each element alone."""
        tensors = [self.param, self.raw_grad, self.master, self.copy, *self.stored]
        numel = self.param.numel()
        if numel <= _RUN or not all(each is None or each.is_contiguous() for each in tensors):
            yield self
            return
        for first in range(0, numel, _RUN):
            run: list[Any] = [x if x is None else x.view(-1)[first : first + _RUN] for x in tensors]
            blocks = slice(first // encodings.BLOCK, (first + _RUN) // encodings.BLOCK)
            is_last = first + _RUN >= numel
            yield replace(
                self,
                **dict(zip(("param", "raw_grad", "master", "copy"), run, strict=False)),
                stored=run[4:],
                step=self.step if self.step is None or is_last else self.step.clone(),
                rounding_key=self.rounding_key
                if self.rounding_key is None
                else rounding.key_moved_on(self.rounding_key, first),
                scales=[scales.view(-1)[blocks] for scales in self.scales],
            )

    def weight(self) -> torch.Tensor:
        param, master = self.param, self.master
        if master is None:
            return param.to(self._dtype)
        if not master.is_floating_point():
            return encodings.join(param, master)
        # Note [Stale masters] in csrc/ops/common/element.h.
        return torch.where(master.to(param.dtype) == param, master, param.to(self._dtype))

    def grad(self) -> torch.Tensor:
        return self.raw_grad.to(self._dtype) * self.settings.grad_shrink * self.settings.grad_factor

    def states(self) -> list[torch.Tensor]:
        if not self.scales:
            return [state.to(self._dtype) for state in self.stored]
        decode = encodings.decode_fine if self.fine_codes else encodings.decode
        return [
            decode(codes, encodings.for_each_element(scales.reshape(-1), codes.numel()))
            for codes, scales in zip(self.stored, self.scales, strict=True)
        ]

    def safe_eps(self, eps: Scalar) -> Scalar:
        """TensorFacts::safe_eps in csrc/ops/common/rule.h."""
        if not (self.scales or any(state.dtype in self.stochastic for state in self.stored)):
            return eps
        return eps.clamp(min=2.0**-63) if isinstance(eps, torch.Tensor) else max(eps, 2.0**-63)

    def store_states(self, *values: torch.Tensor) -> list[torch.Tensor]:
        """Returns them as rounded, unless they are fine codes."""
        rounded = []
        for number, (state, value) in enumerate(zip(self.stored, values, strict=True)):
            if self.scales:
                if self.fine_codes:
                    codes, scales = encodings.encode_fine(value, self._draw())
                else:
                    dither = (self._draw() & 0xFFFFF).to(torch.int32)
                    rounded.append(encodings.coarsen(value, dither))
                    codes, scales = encodings.encode(
                        rounded[-1], state.dtype, rounding.remixed_dither(self._draw())
                    )
                self._store(state, codes)
                self._store(self.scales[number], scales.view(self.scales[number].shape))
            else:
                self._store(state, value, rounding.FIRST_STATE + number)
                rounded.append(state)
        return rounded

    def store_weight(self, value: torch.Tensor) -> None:
        """The last store of a step: it advances the count."""
        weight, copy = (self.param, self.copy) if self.master is None else (self.master, self.param)
        if weight.is_floating_point():
            self._store(weight, value, rounding.WEIGHT)
            if copy is not None:
                self._store(copy, weight)
        else:
            dither = (self._draw() & 0xFF).to(torch.int32) if weight.dtype == torch.int8 else 0
            param, extra = encodings.split(value, weight.dtype, dither)
            self._store(self.param, param)
            self._store(weight, extra)
        if self.step is not None:
            self._store(self.step, self.step + 1)

    def _draw(self) -> torch.Tensor:
        if self._bits is None:
            assert self.rounding_key is not None
            ordered = self.stored[0] if self.scales else self.param
            self._bits = rounding.draw(ordered, self.rounding_key, torch.as_tensor(self.count))
        return self._bits

    def _store(self, target: torch.Tensor, value: torch.Tensor, role: int | None = None) -> None:
        if role is not None and target.dtype in self.stochastic:
            dither = rounding.dither_for(role, self._draw())
            value = rounding.round_stochastically(value.float(), target.dtype, dither)
        target.copy_(self.settings.unless_skipped(value.to(target.dtype), target))


def _rounded_at_random(call: Call) -> tuple[torch.dtype, ...]:
    if "stochastic_rounding" not in call.values:  # a public op, which leaves float16 out
        return (torch.bfloat16,)
    return tuple(NARROW_DTYPES) if call.values["stochastic_rounding"] else ()


def operands_of(call: Call, settings: Settings) -> Iterator[Operands]:
    assert call.op.rule is not None
    states = [call.tensors(f"{name}s") for name in call.op.rule.states]
    steps, masters = iter(call.tensors("steps")), iter(call.tensors("master_params"))
    keys, scales = iter(call.values.get("rounding_keys") or []), iter(call.tensors("scales"))
    copy = next((copy for copy in call.tensors("copies") if copy.numel()), None)
    for param, grad, *own in zip(
        call.tensors("params"), call.tensors("grads"), *states, strict=True
    ):
        master = next(masters, None) if param.dtype in NARROW_DTYPES else None
        key, own_scales = next(keys, None), [*itertools.islice(scales, len(own))]
        stochastic = () if key is None else _rounded_at_random(call)
        encoding = key, stochastic, own_scales, call.op.rule.fine_codes
        yield Operands(settings, param, grad, own, next(steps, None), master, copy, *encoding)
