"""Widens a parameter's operands for a rule in Python, and narrows the results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._codecs import ExtraBits, Floats, random_bits
from .._operands import Operands
from .scalars import Scalar, Scalars

ROW = 128
"""The length of a compiled piece's rows, which is a whole number of every codec's blocks."""


class Sizes(NamedTuple):
    """Of the whole tensor that a piece is from."""

    numel: int | Tensor
    rows: int | Tensor
    columns: int | Tensor


@dataclass
class Values:
    """A parameter in one step. Before its values are read or stored, take its `pieces`."""

    operands: Operands
    scalars: Scalars
    start: random_bits.Start | None
    """Of its random bits."""
    taken: Any = None
    """The number of the step that is being taken."""
    whole: Sizes | None = None
    """None if the tensor has not been cut."""

    def __post_init__(self) -> None:
        self._dtype = torch.promote_types(self.operands.weight.dtype, torch.float32)
        self._bits: Tensor | None = None

    @property
    def count(self) -> Any:
        return self.taken.to(self._dtype) if isinstance(self.taken, Tensor) else self.taken

    def pieces(self, most: int, in_rows: bool = False) -> Iterator["Values"]:
        """So that a rule's temporaries stay small. `in_rows` cuts them for a compiler, too."""
        shape = self.operands.weight.shape
        is_cut = shape.numel() > (0 if in_rows else most)
        sizes = self.whole or (Sizes(shape.numel(), *(1, 1, *shape)[-2:]) if is_cut else None)
        for run in self.operands.pieces(most):
            for piece in _in_compiled_shapes(run) if in_rows and is_cut else [run]:
                yield replace(self, operands=piece, whole=sizes)

    def has_a_compiled_shape(self) -> bool:
        is_cut = self.whole is not None and self.operands.weight.numel() > 1
        return is_cut and all(each.is_contiguous() for each in self.operands.like_weight())

    def weight(self) -> Tensor:
        operands, low_bits = self.operands, self.operands.format.low_bits
        if low_bits is None:
            return operands.weight.to(self._dtype)
        return low_bits.whole(operands.weight, operands.state[-1])

    def grad(self) -> Tensor:
        grad = self.operands.grad.to(self._dtype)
        return grad * self.scalars.grad_shrink * self.scalars.grad_factor

    def statistics(self) -> list[Tensor]:
        """Those of a factored rule, or the factors that have been made of them. They come first."""
        return [arrays[0] for codec, arrays in self.operands.stored() if codec.is_statistic]

    def states(self) -> list[Tensor]:
        shape = self.operands.weight.shape
        return [codec.decode(arrays, shape).to(self._dtype) for codec, arrays in self._stored()]

    def safe_eps(self, eps: Scalar) -> Scalar:
        """TensorFacts::safe_eps in csrc/ops/common/rule.h."""
        stochastic = self.operands.format.stochastic
        if not any(
            codec.draws or arrays[0].dtype in stochastic for codec, arrays in self._stored()
        ):
            return eps
        return eps.clamp(min=2.0**-63) if isinstance(eps, Tensor) else max(eps, 2.0**-63)

    def store_states(self, *values: Tensor | None) -> None:
        """None leaves a state as it is."""
        for number, ((codec, arrays), value) in enumerate(zip(self._stored(), values, strict=True)):
            if value is None:
                continue
            if isinstance(codec, Floats):
                self._store(arrays[0], value, random_bits.FIRST_STATE + number)
                continue
            for array, new in zip(arrays, codec.encode(value, self._draw()), strict=True):
                self._store(array, new.view(array.shape))

    def as_stored(self, *values: Tensor) -> list[Tensor]:
        """What `store_states` has rounded these to, before any codes limited their range."""
        return [
            arrays[0] if isinstance(codec, Floats) else codec.rounded(value, self._draw())
            for (codec, arrays), value in zip(self._stored(), values, strict=True)
        ]

    def store_weight(self, value: Tensor) -> None:
        weight, low_bits = self.operands.weight, self.operands.format.low_bits
        if low_bits is None:
            return self._store(weight, value, random_bits.WEIGHT)
        narrow, low = value, value
        if isinstance(low_bits, ExtraBits):
            narrow, low = low_bits.split(value, self._draw() if low_bits.draws else None)
        self._store(self.operands.state[-1], low)
        self._store(weight, narrow)

    def _stored(self) -> list[tuple[Any, Sequence[Tensor]]]:
        """The states that have a value for each element."""
        every = self.operands.stored()[: len(self.operands.format.states)]
        return [(codec, arrays) for codec, arrays in every if not codec.is_statistic]

    def _draw(self) -> Any:
        """None for a conversion that rounds to nearest."""
        if self._bits is None and self.start is not None:
            start, secret = self.start
            positions = random_bits.positions(self.operands.weight)
            self._bits = random_bits.bits_at(positions, start + self.operands.position, secret)
        return self._bits

    def _store(self, target: Tensor, value: Tensor, role: int | None = None) -> None:
        if role is not None and target.dtype in self.operands.format.stochastic:
            dither = random_bits.dither_for(role, self._draw())
            value = random_bits.round_stochastically(value.float(), target.dtype, dither)
        target.copy_(self.scalars.unless_skipped(value.to(target.dtype), target))


def _in_compiled_shapes(run: Operands) -> Iterator[Operands]:
    """A matrix of whole rows, and what is left as vectors of at most one row.

    One graph serves all sizes of each, as Dynamo singles out only a size of 0 or 1.
    """
    if not all(each.is_contiguous() for each in run.like_weight()):
        yield run
        return
    count = run.weight.numel()
    body = count // ROW * ROW if count >= 2 * ROW else 0
    if body:
        yield run.cut(lambda x: (x if body == count else x.view(-1)[:body]).view(-1, ROW))
    for first in range(body, count, ROW):
        yield run.cut(lambda x, first=first: x.view(-1)[first : first + ROW], first)  # type: ignore[misc]
