"""The codes and the extra bits of csrc/ops/common/encodings.h, in ATen calls."""

import torch
from torch import Tensor

BLOCK = 128
EXTRA_DTYPES = {8: torch.int8, 16: torch.int16}

HALFWAY = 1 << 19
"""The dither with which `coarsen` rounds to nearest."""

HALFWAY_BELOW_RANGE = 1 << 15
"""The dither with which `encode` does."""

HALFWAY_TWICE = 0x8000_8000
"""The draw with which `encode_fine` does."""

_INFINITY = 0x7F800000 >> 20


def block_count(numel: int) -> int:
    return -(-numel // BLOCK)


def _top(dtype: torch.dtype) -> int:
    return 127 if dtype == torch.int8 else 255


def for_each_element(scales: Tensor, numel: int) -> Tensor:
    return scales.unsqueeze(1).expand(-1, BLOCK).reshape(-1)[:numel]


def _bits_without_nan(values: Tensor) -> Tensor:
    return torch.where(values == values, values, torch.inf).view(torch.int32)


def _largest_of_each_block(sizes: Tensor) -> Tensor:
    return torch.cat([sizes, sizes.new_zeros(-len(sizes) % BLOCK)]).view(-1, BLOCK).amax(1)


def coarsen(values: Tensor, dither: Tensor | int) -> Tensor:
    """Float32 values with 3 bits of mantissa."""
    return ((_bits_without_nan(values) + dither) & -(1 << 20)).view(torch.float32)


def encode(coarse: Tensor, dtype: torch.dtype, dither: Tensor | int) -> tuple[Tensor, Tensor]:
    """The codes, and the scale of each block. `dither` has 16 bits for what is below the range."""
    bits, top = coarse.reshape(-1).view(torch.int32), _top(dtype)
    steps = bits >> 20 & 0x7FF
    largest = _largest_of_each_block(torch.where(steps < _INFINITY, steps, 0))
    scales = (largest - top + 8).clamp(min=0) >> 3
    scale = for_each_element(scales, len(steps))
    codes = (steps - 8 * scale).clamp(0, top)
    if dtype == torch.int8:
        eighths = torch.where(steps < 8, 2 * steps, 8 + (steps & 7))
        exact = eighths << 17 >> (scale - (steps >> 3)).clamp(0, 31)
        dither = dither.reshape(-1) if isinstance(dither, Tensor) else dither
        codes = codes.maximum((exact >= 9 * (2 * dither + 1)).to(torch.int32))
        codes = torch.where(bits < 0, codes - 128, codes)
    else:
        codes = codes.maximum(steps.clamp(max=1))
    return codes.to(dtype).view(coarse.shape), scales.to(torch.uint8)


def decode(codes: Tensor, scale_of_each: Tensor) -> Tensor:
    wide, top = codes.to(torch.int32), _top(codes.dtype)
    size = wide & top
    steps = torch.where(size == 0, 0, size + 8 * scale_of_each.to(torch.int32).view(codes.shape))
    bits = torch.where(size == top, _INFINITY, steps) << 20
    return (bits | wide & -(1 << 31)).view(torch.float32)


def encode_fine(values: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
    """Note [Fine codes]. `values` are float32, and `draw` has 32 bits for each."""
    first, second = ((half & 0xFFFF).to(torch.int32).reshape(-1) for half in (draw, draw >> 16))
    bits = _bits_without_nan(values).reshape(-1) + first >> 16
    magnitude = bits & 0x7FFF
    finite = magnitude < 0x7F80
    largest = _largest_of_each_block(torch.where(finite, magnitude, 0))
    scales = (largest + 127 - 4 * 126).clamp(min=0) >> 7
    scale = for_each_element(scales, len(bits))
    octave = ((magnitude >> 7) - 1).clamp(min=0).minimum(scale)
    exact = magnitude - (octave << 7) << 14 >> (scale - octave).clamp(max=31)
    size = torch.where(finite, exact + second >> 16, 127)
    codes = torch.where(bits < 0, size - 128, size)
    return codes.to(torch.int8).view(values.shape), scales.to(torch.uint8)


def decode_fine(codes: Tensor, scale_of_each: Tensor) -> Tensor:
    wide = codes.to(torch.int32)
    size = wide & 127
    is_small = (size < 32).to(torch.int32)
    octave = scale_of_each.to(torch.int32).view(codes.shape) + is_small << 23
    finite = (octave + (size << 18)).view(torch.float32) - (octave * is_small).view(torch.float32)
    bits = torch.where(size == 127, _INFINITY << 20, finite.view(torch.int32))
    return (bits | wide & -(1 << 31)).view(torch.float32)


def _dropped_bits(dtype: torch.dtype) -> int:
    return 16 - 8 * dtype.itemsize


def join(weight: Tensor, extra: Tensor) -> Tensor:
    wide = weight.float()
    bits = wide.view(torch.int32) + (extra.to(torch.int32) << _dropped_bits(extra.dtype))
    whole = bits.view(torch.float32)
    return torch.where(whole == whole, whole, wide)


def split(whole: Tensor, dtype: torch.dtype, dither: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """The weight and its extra bits."""
    bits = torch.where(whole == whole, whole, torch.nan).view(torch.int32) + dither
    weight = (bits + 0x8000) & -0x10000
    return weight.view(torch.float32).bfloat16(), (bits - weight >> _dropped_bits(dtype)).to(dtype)


def _nearest_extra(rest: Tensor, dtype: torch.dtype) -> Tensor:
    """`rest` counts float32's last places."""
    dropped, limits = _dropped_bits(dtype), torch.iinfo(dtype)
    return (rest + (1 << dropped) // 2 >> dropped).clamp(limits.min, limits.max).to(dtype)


def remainder(whole: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The extra bits that bring a given weight closest to `whole`."""
    return _nearest_extra(whole.view(torch.int32) - weight.float().view(torch.int32), dtype)


def resized(extra: Tensor, dtype: torch.dtype) -> Tensor:
    """16 extra bits for 8, or the nearest 8 for 16."""
    return _nearest_extra(extra.to(torch.int32) << _dropped_bits(extra.dtype), dtype)
