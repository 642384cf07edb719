"""A buffer as one tensor of floats under its own name, as torch's optimizers keep it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._checks import FLOAT_DTYPES
from .base import Array, Entries, StateCodec


class Floats(StateCodec):
    state_dtypes = FLOAT_DTYPES
    is_native = True

    @classmethod
    def offered_for(cls, buffer: Any, state_dtype: torch.dtype) -> "Floats":
        return cls(Array(buffer.name, state_dtype))

    def needs_conversion(self, entries: Entries) -> bool:
        array = entries.get(self.key)
        is_float = isinstance(array, Tensor) and array.is_floating_point()
        return is_float and array.dtype != self.arrays[0].dtype  # type: ignore[union-attr]

    def start(self, param: Tensor, first_value: float, stream: int, on_host: bool) -> float:
        return first_value

    def decode(self, arrays: Sequence[Tensor]) -> Tensor:
        return arrays[0].float()

    def encode(self, values: Tensor, bits: Tensor | None) -> list[Tensor]:
        return [values]  # the copy into the array rounds them
