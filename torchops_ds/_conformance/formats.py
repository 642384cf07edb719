"""docs/reference/formats.md in float64 arithmetic. No kernel shares it: those work on bits."""

import math

import torch
from torch import Tensor

BLOCK = 128
_SMALLEST_NORMAL = 2.0**-126


def _spacing(values: Tensor, mantissa_bits: int, smallest: float = _SMALLEST_NORMAL) -> Tensor:
    exponent = torch.frexp(values.abs().clamp(min=smallest)).exponent - 1
    return torch.exp2((exponent - mantissa_bits).double())


def rounded(values: Tensor, mantissa_bits: int, chance: Tensor | float) -> Tensor:
    """Away from 0 if `chance`, in [0, 1), and the part that is cut off add up to 1."""
    values = values.float().double()
    spacing = _spacing(values, mantissa_bits)
    sizes = ((values.abs() / spacing + chance).floor() * spacing).float().double()
    return torch.where(values.isfinite(), sizes.copysign(values), values)


def rounded_to_16_bits(values: Tensor, dtype: torch.dtype, dither: Tensor) -> Tensor:
    """`dither` has 16 random bits. Beyond float16's, float32 has only 13 for them to meet."""
    values = values.float().double()
    is_in_range = values.abs() < torch.finfo(dtype).max
    if dtype == torch.bfloat16:
        return rounded(values, 7, dither.double() / 2**16 * is_in_range)
    spacing = _spacing(values, 10, torch.finfo(dtype).tiny)
    places = (values.abs() / spacing * 2**13).round() + dither // 8
    sizes = (places / 2**13).floor() * spacing
    return torch.where(is_in_range, sizes.copysign(values), values.to(dtype).double())


def _value_of(steps: Tensor) -> Tensor:
    """The number with 3 bits of mantissa that is so many above 0."""
    octave, eighths = steps // 8, steps % 8
    return torch.where(octave > 0, 8 + eighths, 2 * eighths) * torch.exp2((octave - 130).double())


_VALUES = _value_of(torch.arange(2040))


def _for_each(scales: Tensor, like: Tensor) -> Tensor:
    return scales.long().repeat_interleave(BLOCK)[: like.numel()].view(like.shape)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    signed = codes.dtype == torch.int8
    size, top = (codes.long() % 128, 127) if signed else (codes.long(), 255)
    values = _value_of(size + 8 * _for_each(scales, codes)).float().double()
    values = values.masked_fill(size == 0, 0).masked_fill(size == top, math.inf)
    return torch.where(codes < 0, -values, values) if signed else values


def within_range(
    coarse: Tensor, scales: Tensor, dtype: torch.dtype, dither: Tensor | int
) -> Tensor:
    """With what is less than size 1 made that, or 0. `dither` has 16 random bits."""
    least = decode(torch.ones_like(coarse, dtype=dtype), scales)
    threshold = (dither + 0.5) / 2**16 * least if dtype == torch.int8 else 0
    rises = (coarse.abs() >= threshold) & (coarse != 0)
    return torch.where(coarse.abs() < least, (least * rises).copysign(coarse), coarse)


def encode(
    coarse: Tensor, dtype: torch.dtype, dither: Tensor | int = 2**15
) -> tuple[Tensor, Tensor]:
    """Of values with 3 bits of mantissa."""
    signed, flat = dtype == torch.int8, coarse.nan_to_num(math.inf, math.inf, -math.inf).flatten()
    top, steps = 127 if signed else 255, torch.searchsorted(_VALUES, flat.abs())
    finite = torch.nn.functional.pad(steps * flat.isfinite(), (0, -len(steps) % BLOCK))
    scales = ((finite.view(-1, BLOCK).amax(1) - (top - 1)) / 8).ceil().clamp(min=0)
    limited = within_range(flat.view(coarse.shape), scales, dtype, dither).flatten()
    size = (steps - 8 * _for_each(scales, steps)).clamp(1, top) * (limited != 0)
    codes = size - 128 * flat.signbit() if signed else size
    return codes.to(dtype).view(coarse.shape), scales.to(torch.uint8)


def decode_fine(codes: Tensor, scales: Tensor) -> Tensor:
    size = codes.long() % 128
    units = torch.where(size < 32, size, (32 + size % 32) * torch.exp2(size // 32 - 1.0))
    values = (units * torch.exp2(_for_each(scales, codes).double() - 131)).float().double()
    values = values.masked_fill(size == 127, math.inf)
    return torch.where(codes < 0, -values, values)


def fine_scales(values: Tensor) -> Tensor:
    """The least with which size 126, which is 248 units, reaches each block's finite values."""
    sizes = values.nan_to_num(0, 0, 0).abs().flatten()
    largest = torch.nn.functional.pad(sizes, (0, -len(sizes) % BLOCK)).view(-1, BLOCK).amax(1)
    return torch.searchsorted(248 * torch.exp2(torch.arange(256).double() - 131), largest).byte()


def encode_fine(values: Tensor, scales: Tensor, chance: Tensor | float) -> Tensor:
    """Of values with 7 bits of mantissa. `chance` is as in `rounded`."""
    values = values.nan_to_num(math.inf, math.inf, -math.inf)
    units = values.abs() / torch.exp2(_for_each(scales, values).double() - 131)
    size = torch.minimum(units, torch.minimum(32 + units / 2, 64 + units / 4))
    size = torch.where(values.isfinite(), (size + chance).floor().clamp(max=126), 127)
    return (size - 128 * values.signbit()).to(torch.int8)


def join(weight: Tensor, extra: Tensor) -> Tensor:
    """Below a power of two, numbers lie twice as close."""
    weight, bits = weight.double(), 7 + 8 * extra.dtype.itemsize
    spacing = _spacing(torch.where(extra < 0, weight * (1 - 2.0**-10), weight), bits)
    size = (weight.abs() + extra * spacing).clamp(min=0)
    return torch.where(weight.isfinite(), size.copysign(weight), weight)
