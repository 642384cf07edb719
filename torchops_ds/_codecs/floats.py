"""A state as one tensor of floats under its own name, as torch's optimizers keep it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import FLOAT_DTYPES
from .base import Array, Entries, Shape, StateCodec, Wishes


class Floats(StateCodec):
    name, state_dtypes, draws = "floats", FLOAT_DTYPES, False

    def __init__(self, key: str, dtype: torch.dtype, shape: Shape | None = None) -> None:
        super().__init__(Array(key, dtype, shape=shape), list_name="statistics" if shape else "")

    @classmethod
    def offered_for(cls, spec: Wishes, state_dtype: torch.dtype) -> "Floats":
        return cls(spec.name, state_dtype)

    def needs_conversion(self, entries: Entries) -> bool:
        array = entries.get(self.key)
        is_float = isinstance(array, Tensor) and array.is_floating_point()
        return is_float and array.dtype != self.arrays[0].dtype  # type: ignore[union-attr]

    def start(self, param: Tensor, first_value: float, sequence: int, on_host: bool) -> float:
        return first_value

    def decode(self, arrays: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return arrays[0]

    def encode(self, values: Tensor, bits: Tensor | None) -> list[Tensor]:
        return [values]  # the copy into the array rounds them
