"""Lends a piece's codes and extra bits to Python code as floats, through the conversion ops."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._codecs import Codec, ExtraBits, Floats
from .._codecs.random_bits import key_moved_on
from .._operands import Format, Operands
from .._torch.dispatcher import below_inplace_or_view

_FLOATS = Floats("", torch.float32)


def is_converted(codec: Codec) -> bool:
    return codec.name not in ("", "floats", "master")


class Scratch:
    """Float32 arrays that serve one piece after another. New ones would fault in every page."""

    def __init__(self) -> None:
        self._arrays: dict[object, Tensor] = {}

    def take(self, purpose: object, like: Tensor) -> Tensor:
        if purpose not in self._arrays:
            self._arrays[purpose] = like.new_empty(0, dtype=torch.float32)
        return self._arrays[purpose].resize_(like.shape)


@contextlib.contextmanager
def decoded(piece: Operands, key: int | Tensor | None, scratch: Scratch) -> Iterator[Operands]:
    """The piece with float32 copies of those. Unless the block raises, they are encoded again.

    With the parameter's rounding key, they are rounded as its next step would, and else to nearest.
    """
    old, weight = piece.format, piece.weight
    copies: list[tuple[str, Tensor, Sequence[Tensor]]] = []
    arrays: list[Tensor] = []
    states, low_bits = [], old.low_bits
    for codec, own in piece.stored():
        if is_converted(codec):
            values = scratch.take(len(copies), weight)
            copies.append((codec.name, values, [weight, *own] if codec is low_bits else own))
            own = [values]
        if isinstance(codec, ExtraBits):
            weight, low_bits, own = own[0], None, []
        elif codec is not low_bits:
            states.append(_FLOATS if is_converted(codec) else codec)
        arrays += own
    with below_inplace_or_view():
        for name, values, (main, other) in copies:
            torch.ops.deepspeed.decode_state_.default(name, [values], [main], [other])
    format = Format(states, low_bits, old.stochastic)  # type: ignore[arg-type]
    yield piece._replace(format=format, weight=weight, state=arrays)
    rounding = {}
    if key is not None:
        keys = torch.as_tensor(key_moved_on(key, piece.position)).view(1)  # type: ignore[type-var]
        rounding = {"rounding_keys": keys, "steps": [piece.step]}
    torch.autograd.graph.increment_version([x for *_, stored in copies for x in stored])
    with below_inplace_or_view():
        for name, values, (main, other) in copies:
            torch.ops.deepspeed.encode_state_.default(name, [values], [main], [other], **rounding)
