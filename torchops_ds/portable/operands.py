"""Widens a call's tensors for the rules and narrows the results, without waiting for the device."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .._call import Call
from .._checks import NARROW_DTYPES, RATE
from .._declarations import Input
from .._state import random_bits
from .._state.buffers import buffers_of
from .._state.codecs import EXTRA_BITS, MASTER, LowBits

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


class Settings:
    """The scalars of a call. Only float64 tensors make them float64, which a device may lack.

    The rule's inputs are attributes. `one_minus_beta1` and the like are exact where `1 - beta1` in
    float32 would not be.
    """

    def __init__(self, values: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        self._values, self._device, self._dtype = values, device, dtype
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
        if value.is_cpu:
            return float(value)
        return value.reshape(()).to(self._device, torch.promote_types(value.dtype, self._dtype))

    def unless_skipped(self, new: torch.Tensor, old: torch.Tensor | float) -> torch.Tensor:
        if isinstance(self.skip, torch.Tensor):
            return torch.where(self.skip, old, new)
        if not self.skip:
            return new
        return old if isinstance(old, torch.Tensor) else torch.full_like(new, old)


class TensorSettings(Settings):
    """The same values for a compiled graph, with a tensor for each number."""

    def __init__(
        self, source: Settings, inputs: Sequence[Input], tensor: Callable[[Scalar], torch.Tensor]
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


class Sizes(NamedTuple):
    """Of the whole tensor that a piece is from."""

    numel: Any
    rows: Any
    columns: Any


@dataclass
class Operands:
    """One parameter with its gradient and state, or a piece of them."""

    settings: Settings
    param: torch.Tensor
    raw_grad: torch.Tensor
    stored: list[torch.Tensor]
    master: torch.Tensor | None
    copy: torch.Tensor | None
    stochastic: tuple[torch.dtype, ...]
    """The dtypes that are rounded at random."""
    codecs: list[Any]
    scales: list[Any]
    """Both are empty unless some states are codes. One that is not has None for its scales."""
    stream: random_bits.Stream | None
    taken: Any = None
    """The number of the step that is being taken."""
    statistics: Sequence[torch.Tensor] = ()
    """Those of a factored rule, or the factors that have been made of them."""
    first: Any = 0
    """Where this piece starts in the tensor."""
    whole: Sizes | None = None
    """None if the tensor has not been cut."""

    def __post_init__(self) -> None:
        self._dtype = torch.promote_types(self.param.dtype, torch.float32)
        self._bits: torch.Tensor | None = None

    @property
    def count(self) -> Any:
        return self.taken.to(self._dtype) if isinstance(self.taken, torch.Tensor) else self.taken

    def tensors(self) -> list[torch.Tensor]:
        """Those with a value for each element or block."""
        every = self.param, self.raw_grad, self.master, self.copy, *self.stored, *self.scales
        return [each for each in every if each is not None]

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Operands":
        """With `function` of each of those in its place."""

        def of(tensor: Any) -> Any:
            return tensor if tensor is None else function(tensor)

        single = {name: of(vars(self)[name]) for name in ("param", "raw_grad", "master", "copy")}
        stored, scales = [*map(of, self.stored)], [*map(of, self.scales)]
        return replace(self, **single, stored=stored, scales=scales)

    def is_row_major(self) -> bool:
        """Whether its elements count in that order, and not as they lie in memory."""
        return len(self.scales) + len(self.statistics) > 0

    def weight(self) -> torch.Tensor:
        if self.master is None:
            return self.param.to(self._dtype)
        return _low_bits_codec(self.master).whole(self.param, self.master)

    def grad(self) -> torch.Tensor:
        return self.raw_grad.to(self._dtype) * self.settings.grad_shrink * self.settings.grad_factor

    def states(self) -> list[torch.Tensor]:
        return [
            self.codecs[i].decode([state, self.scales[i]])
            if self._has_codes(i)
            else state.to(self._dtype)
            for i, state in enumerate(self.stored)
        ]

    def _has_codes(self, number: int) -> bool:
        return number < len(self.scales) and self.scales[number] is not None

    def safe_eps(self, eps: Scalar) -> Scalar:
        """TensorFacts::safe_eps in csrc/ops/common/rule.h."""
        if not (self.scales or any(state.dtype in self.stochastic for state in self.stored)):
            return eps
        return eps.clamp(min=2.0**-63) if isinstance(eps, torch.Tensor) else max(eps, 2.0**-63)

    def store_states(self, *values: torch.Tensor) -> None:
        for number, (state, value) in enumerate(zip(self.stored, values, strict=True)):
            if self._has_codes(number):
                codes, scales = self.codecs[number].encode(value, self._draw())
                self._store(state, codes)
                self._store(self.scales[number], scales.view(self.scales[number].shape))
            else:
                self._store(state, value, random_bits.FIRST_STATE + number)

    def as_stored(self, *values: torch.Tensor) -> list[torch.Tensor]:
        """What `store_states` has rounded these to, before any codes limited their range."""
        pairs = zip(self.codecs, values, strict=False)
        return [codec.rounded(value, self._draw()) for codec, value in pairs] or self.stored

    def store_weight(self, value: torch.Tensor) -> None:
        weight, copy = (self.param, self.copy) if self.master is None else (self.master, self.param)
        if weight.is_floating_point():
            self._store(weight, value, random_bits.WEIGHT)
            if copy is not None:
                self._store(copy, weight)
        else:
            codec: Any = _low_bits_codec(weight)
            param, extra = codec.split(value, self._draw() if codec.draws else None)
            self._store(self.param, param)
            self._store(weight, extra)

    def _draw(self) -> torch.Tensor:
        if self._bits is None:
            assert self.stream is not None
            start, secret = self.stream
            positions = random_bits.positions(self.param, self.is_row_major())
            self._bits = random_bits.bits_at(positions, start + self.first, secret)
        return self._bits

    def _store(self, target: torch.Tensor, value: torch.Tensor, role: int | None = None) -> None:
        if role is not None and target.dtype in self.stochastic:
            dither = random_bits.dither_for(role, self._draw())
            value = random_bits.round_stochastically(value.float(), target.dtype, dither)
        target.copy_(self.settings.unless_skipped(value.to(target.dtype), target))


def _low_bits_codec(stored: torch.Tensor) -> LowBits:
    return MASTER if stored.is_floating_point() else EXTRA_BITS[8 * stored.itemsize]


def _rounded_at_random(call: Call) -> tuple[torch.dtype, ...]:
    if "stochastic_rounding" not in call.values:  # a public op, which leaves float16 out
        return (torch.bfloat16,)
    return tuple(NARROW_DTYPES) if call.values["stochastic_rounding"] else ()


def operands_of(
    call: Call, settings: Settings, counts: Sequence[Any], streams: Sequence[random_bits.Stream]
) -> Iterator[Operands]:
    assert call.op.rule is not None
    states = [call.tensors(f"{name}s") for name in call.op.rule.states]
    masters, scales = iter(call.tensors("master_params")), call.tensors("scales")
    codecs = [buffer.codecs[torch.int8] for buffer in buffers_of(call.op.rule) if scales]
    statistics = iter(call.tensors("statistics"))
    copy = next((copy for copy in call.tensors("copies") if copy.numel()), None)
    stochastic = _rounded_at_random(call) if streams else ()
    every = zip(call.tensors("params"), call.tensors("grads"), *states, strict=True)
    for index, (param, grad, *own) in enumerate(every):
        master = next(masters, None) if param.dtype in NARROW_DTYPES else None
        yield Operands(
            *(settings, param, grad, own, master, copy, stochastic, codecs),
            scales=scales[index :: call.count],
            stream=streams[index] if streams else None,
            taken=counts[index],
            statistics=[*itertools.islice(statistics, 2 if param.dim() >= 2 else 1)],
        )
