"""8-bit state with 5 bits of mantissa. See Note [Fine codes] in csrc/ops/common/encodings.h."""

from typing import Any

import torch
from torch import Tensor

from .base import Wishes
from .scale_tables import for_each_element
from .scaled import INFINITY, ScaledCodes, bits_without_nan, largest_of_each_block


class FineCodes(ScaledCodes):
    name, state_dtypes = "fine_codes", (torch.int8,)

    @classmethod
    def offered_for(cls, spec: Wishes, state_dtype: torch.dtype) -> "FineCodes | None":
        return cls(spec.name, "_fine_codes", torch.int8) if spec.needs_precision else None

    def decode_each(self, codes: Tensor, scales: Tensor) -> Tensor:
        size = codes & 127
        is_small = (size < 32).int()
        octave = scales + is_small << 23
        offset = (octave * is_small).view(torch.float32)
        finite = (octave + (size << 18)).view(torch.float32) - offset
        bits = torch.where(size == 127, INFINITY, finite.view(torch.int32))
        return (bits | codes & -(1 << 31)).view(torch.float32)

    def encode(self, values: Tensor, bits: Tensor | None) -> list[Tensor]:
        dithers: Any = (0x8000, 0x8000)
        if bits is not None:
            dithers = [(half & 0xFFFF).int().reshape(-1) for half in (bits, bits >> 16)]
        narrow = bits_without_nan(values).reshape(-1) + dithers[0] >> 16
        magnitude = narrow & 0x7FFF
        finite = magnitude < INFINITY >> 16
        largest = largest_of_each_block(torch.where(finite, magnitude, 0))
        scales = (largest + 127 - 4 * 126).clamp(min=0) >> 7
        scale = for_each_element(scales, len(narrow))
        octave = ((magnitude >> 7) - 1).clamp(min=0).minimum(scale)
        exact = magnitude - (octave << 7) << 14 >> (scale - octave).clamp(max=31)
        size = torch.where(finite, exact + dithers[1] >> 16, 127)
        codes = torch.where(narrow < 0, size - 128, size)
        return [codes.to(torch.int8).view(values.shape), scales.to(torch.uint8)]
