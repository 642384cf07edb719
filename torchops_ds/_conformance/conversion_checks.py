"""The checks of `encode_state_` and `decode_state_`. Each result must be the format's, exactly."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _library
from .._codecs import random_bits
from . import formats, operand
from .check import Check, expect_equal, expect_error
from .operand import Layout, Operand

OPS = ["encode_state_", "decode_state_"]

_CODES = {"codes": torch.int8, "unsigned_codes": torch.uint8, "fine_codes": torch.int8}
_EXTRA_BITS = {"extra_8_bits": torch.int8, "extra_16_bits": torch.int16}
_KEY, _COUNT = (77 << 32) + 2**32 - 50, 4.0


class _Case(NamedTuple):
    shapes: tuple[tuple[int, ...], ...] = ((300,), (5, 7), (1,))
    dtype: torch.dtype = torch.float32
    layout: Layout = operand.contiguous
    stochastic: bool = True
    octaves: float = 3
    """How widely the values of a block are spread."""


_CASES = {
    ("dtypes", "float32"): _Case(),
    ("dtypes", "bfloat16"): _Case(dtype=torch.bfloat16),
    ("dtypes", "float16"): _Case(dtype=torch.float16),
    ("options", "to nearest"): _Case(stochastic=False),
    ("options", "values out of range"): _Case(shapes=((4000,),), octaves=40),
    ("options", "values out of range, to nearest"): _Case(((4000,),), stochastic=False, octaves=40),
    ("sizes", "around blocks"): _Case(tuple((n,) for n in (0, 31, 127, 128, 129, 256, 2049))),
    ("sizes", "no dimensions"): _Case(((),)),
    ("sizes", "empty list"): _Case(()),
    ("sizes", "several chunks"): _Case(((2**16 + 133,),)),
    ("layouts", "unaligned"): _Case(layout=operand.unaligned),
    ("layouts", "transposed"): _Case(((9, 37), (70, 40)), layout=operand.transposed),
    ("layouts", "channels_last"): _Case(((4, 3, 4, 5),), layout=operand.channels_last),
}


def _values(codec: str, case: _Case, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    sizes = torch.exp2(-case.octaves * torch.rand(shape, generator=generator))
    values = (torch.randn(shape, generator=generator) * sizes).to(case.dtype)
    return values.abs() if codec == "unsigned_codes" else values


def _encoded(codec: str, values: Tensor, stochastic: bool) -> tuple[Tensor, Tensor]:
    bits = random_bits.draw(values.contiguous(), _KEY, torch.tensor(_COUNT + 1))

    def chance(dither: Tensor, count: int) -> Tensor | float:
        return (dither % 2**count).double() / 2**count if stochastic else 0.5

    if codec == "fine_codes":
        narrow = formats.rounded(values, 7, chance(bits, 16))
        scales = formats.fine_scales(narrow)
        return formats.encode_fine(narrow, scales, chance(bits >> 16, 16)), scales
    if codec in _CODES:
        dither = random_bits.remixed_dither(bits) if stochastic else 2**15
        return formats.encode(formats.rounded(values, 3, chance(bits, 20)), _CODES[codec], dither)
    dtype = _EXTRA_BITS[codec]
    whole = formats.rounded(values, 7 + 8 * dtype.itemsize, chance(bits, 8))
    weight = formats.rounded(whole, 7, 0.5)
    rest = whole.float().view(torch.int32) - weight.float().view(torch.int32)
    return weight.bfloat16(), (rest >> 16 - 8 * dtype.itemsize).to(dtype)


def _prepare(
    op: str, codec: str, case: _Case, device: torch.device
) -> tuple[list[list[Operand]], dict[str, Any]]:
    """For each tensor, its values, what encodes them, and what lies beside that."""
    operands, encodes = [], op == "encode_state_"
    for index, shape in enumerate(case.shapes):
        values = _values(codec, case, shape)
        arrays = _encoded(codec, values, False)
        given = (values, *map(torch.ones_like, arrays)) if encodes else (values * 0, *arrays)
        layouts = [case.layout, *[operand.contiguous if codec in _CODES else case.layout] * 2]
        names = (f"{name}[{index}]" for name in ("values", "encoded", "auxiliary"))
        operands.append([*map(Operand, names, given, [device] * 3, layouts)])
    lists = ([each[role].tensor for each in operands] for role in range(3))
    arguments = dict(zip(("codec", "values", "encoded", "auxiliary"), (codec, *lists), strict=True))
    if encodes and case.stochastic:
        arguments["rounding_keys"] = torch.full([len(operands)], _KEY)  # type: ignore[assignment]
        arguments["steps"] = [torch.tensor(_COUNT).to(device) for _ in operands]
    return operands, arguments


def _check(op: str, codec: str, case: _Case, device: torch.device) -> None:
    operands, arguments = _prepare(op, codec, case, device)
    _library.overload(op)(**arguments)
    for values, *arrays in operands:
        if op == "encode_state_":
            for array, expected in zip(
                arrays, _encoded(codec, values.before, case.stochastic), strict=True
            ):
                expect_equal(array.name, array.after(), expected)
        else:
            decode = (
                formats.decode_fine
                if codec == "fine_codes"
                else formats.decode
                if codec in _CODES
                else formats.join
            )
            expected = decode(*(array.before for array in arrays))
            expect_equal(values.name, values.after(), expected.float().to(case.dtype))
        for read in [values] if op == "encode_state_" else arrays:
            read.expect_unchanged()
    for count in arguments.get("steps", ()):
        expect_equal("steps, which must not change", count, torch.tensor(_COUNT))


_FAULTS: dict[str, tuple[str, Any]] = {
    "an unknown codec": ("codec", lambda _: "floats"),
    "lists of unequal length": ("encoded", lambda x: x[:-1]),
    "values that are too short": ("values", lambda x: [x[0][:-1], *x[1:]]),
    "integer values": ("values", lambda x: [*x[:-1], x[-1].int()]),
    "float32 in place of what is encoded": ("encoded", lambda x: [*x[:-1], x[-1].float()]),
    "an auxiliary tensor in int32": ("auxiliary", lambda x: [*x[:-1], x[-1].int()]),
}


def _check_refusal(op: str, codec: str, name: str, spoil: Any, device: torch.device) -> None:
    operands, arguments = _prepare(op, codec, _Case(), device)
    arguments[name] = spoil(arguments[name])
    expect_error(lambda: _library.overload(op)(**arguments), ValueError, RuntimeError)
    for each in (each for three in operands for each in three):
        each.expect_unchanged()


def _opcheck(op: str, codec: str, device: torch.device) -> None:
    torch.library.opcheck(_library.overload(op), (), _prepare(op, codec, _Case(), device)[1])


def checks(op: str, device: torch.device, dtypes: set[torch.dtype]) -> Iterator[Check]:
    for codec in (*_CODES, *(_EXTRA_BITS if torch.bfloat16 in dtypes else ())):
        for (topic, name), case in _CASES.items():
            if case.dtype in dtypes:
                yield Check(op, topic, f"{codec}: {name}", partial(_check, op, codec, case, device))
        for name, fault in _FAULTS.items():
            yield Check(
                op, "errors", f"{codec}: {name}", partial(_check_refusal, op, codec, *fault, device)
            )
        if codec in ("codes", "extra_8_bits"):
            yield Check(
                op,
                "opcheck",
                f"{codec}: torch.library.opcheck",
                partial(_opcheck, op, codec, device),
            )
