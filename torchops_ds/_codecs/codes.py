"""8-bit state with 3 bits of mantissa. The same as csrc/ops/common/encodings.h, to the bit."""

import torch
from torch import Tensor

from .base import Wishes
from .random_bits import remixed_dither
from .scale_tables import for_each_element
from .scaled import INFINITY, ScaledCodes, bits_without_nan, largest_of_each_block


class Codes(ScaledCodes):
    state_dtypes = (torch.int8,)

    def __init__(self, name: str, never_negative: bool) -> None:
        super().__init__(name, "_codes", torch.uint8 if never_negative else torch.int8)
        self.name = "unsigned_codes" if never_negative else "codes"
        self._is_signed, self._top = not never_negative, 255 if never_negative else 127

    @classmethod
    def offered_for(cls, spec: Wishes, state_dtype: torch.dtype) -> "Codes | None":
        return None if spec.needs_precision else cls(spec.name, spec.never_negative)

    def decode_each(self, codes: Tensor, scales: Tensor) -> Tensor:
        size = codes & self._top
        eighths = torch.where(size == 0, 0, size + 8 * scales)
        bits = torch.where(size == self._top, INFINITY, eighths << 20)
        return (bits | codes & -(1 << 31)).view(torch.float32)

    def rounded(self, values: Tensor, bits: Tensor | None) -> Tensor:
        """The values with 3 bits of mantissa, before their range is limited."""
        dither = 1 << 19 if bits is None else (bits & 0xFFFFF).int()
        return ((bits_without_nan(values) + dither) & -(1 << 20)).view(torch.float32)

    def encode(self, values: Tensor, bits: Tensor | None) -> list[Tensor]:
        coarse = self.rounded(values, bits).reshape(-1).view(torch.int32)
        steps = coarse >> 20 & 0x7FF
        largest = largest_of_each_block(torch.where(steps < INFINITY >> 20, steps, 0))
        scales = (largest - self._top + 8).clamp(min=0) >> 3
        scale = for_each_element(scales, len(steps))
        codes = (steps - 8 * scale).clamp(0, self._top)
        if self._is_signed:  # what is below the range becomes size 0 or size 1, without bias
            eighths = torch.where(steps < 8, 2 * steps, 8 + (steps & 7))
            exact = eighths << 17 >> (scale - (steps >> 3)).clamp(0, 31)
            dither = 1 << 15 if bits is None else remixed_dither(bits).reshape(-1)
            codes = codes.maximum((exact >= 9 * (2 * dither + 1)).int())
            codes = torch.where(coarse < 0, codes - 128, codes)
        else:  # a variance must not become 0
            codes = codes.maximum(steps.clamp(max=1))
        return [codes.to(self.arrays[0].dtype).view(values.shape), scales.to(torch.uint8)]
