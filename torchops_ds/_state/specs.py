"""What is remembered for each parameter, whichever codec stores it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._checks import FLOAT_DTYPES, NARROW_DTYPES
from .._codecs import EXTRA_BITS, MASTER, Codec, Floats, Imported, StateCodec
from .._codecs.base import Entries, Shape
from .._declarations import Kernel
from .._operands import Format
from .._values import Group
from . import precision


def _keys_of(codecs: Iterable[Codec]) -> list[str]:
    return [*dict.fromkeys(array.key for codec in codecs for array in codec.arrays)]


class StateSpec:
    """One thing that a rule remembers, such as a momentum.

    Args:
        name: its key in `optimizer.state[param]`, when it is stored as floats.
        never_negative: a codec need spend no bit on its sign.
        needs_precision: a codec should give up range for bits of mantissa.
        shape: makes it a statistic, and gives its shape from the parameter's. A statistic has
            32 bits at least, and every rank has all of it.
        is_wide: it has 32 bits at least, whatever the options say.
        sums_for_long: it sums over thousands of steps. Codes would drown it, so bfloat16 takes
            their place; and rounded to nearest it would stall, so there it has 32 bits.
        starts_as_weight: its first value is the parameter's.
    """

    def __init__(
        self,
        name: str,
        never_negative: bool = False,
        needs_precision: bool = False,
        shape: Shape | None = None,
        is_wide: bool = False,
        sums_for_long: bool = False,
        starts_as_weight: bool = False,
    ) -> None:
        self.is_wide, self.sums_for_long = is_wide, sums_for_long
        self.starts_as_weight = starts_as_weight
        self.name, self.never_negative, self.needs_precision = name, never_negative, needs_precision
        wide = shape and Floats(name, torch.float64, shape)
        usual = shape and Floats(name, torch.float32, shape)
        self.codecs: dict[Any, Any] = {
            dtype: (wide if dtype == torch.float64 else usual) or codec
            for kind in StateCodec.kinds
            for dtype in kind.state_dtypes
            if (codec := kind.offered_for(self, dtype))
        }
        """For each value of `state_dtype`, and for what other libraries have saved."""
        self.codecs["imported"] = Imported(name)
        self.keys = _keys_of(self.codecs.values())
        """Every key that it can have in a state."""

    def codec_for(self, group: Group, param_dtype: torch.dtype) -> Any:
        """The codec that the group's options call for."""
        return self.codecs[self.dtype_for(group, param_dtype)]

    def dtype_for(self, group: Group, param_dtype: torch.dtype) -> torch.dtype:
        dtype = precision.state_dtype(group, param_dtype)
        if dtype == torch.float64 or not (self.is_wide or self.sums_for_long):
            return dtype
        if self.is_wide or not precision.is_stochastic(group):
            return torch.float32
        return dtype if dtype in FLOAT_DTYPES else torch.bfloat16

    def other_keys(self, wanted: Codec | None) -> list[str]:
        """Those that a state does not have once it is in the `wanted` codec."""
        own = [] if wanted is None else [array.key for array in wanted.arrays]
        return [key for key in self.keys if key not in own]

    def all_in(self, entries: Entries) -> list[Any]:
        """The codecs whose keys a state has, in the order of those keys."""
        by_key = {codec.key: codec for codec in self.codecs.values()}
        return [by_key[key] for key in entries if key in by_key]

    def found_in(self, entries: Entries) -> Any:
        """The codec that a state has it in, or None. Of two, the user has assigned the later."""
        for codec in self.all_in(entries)[-1:]:
            if all([entries.get(array.key) is not None for array in codec.arrays]):
                return codec
        return None


class _LowBitsSpec(StateSpec):
    """Every rule has this one. Its codec is None for a parameter that keeps no low bits."""

    def __init__(self) -> None:
        self.starts_as_weight = False
        self.name, self.codecs = "low bits", {"master": MASTER, **EXTRA_BITS}
        self.keys = _keys_of(self.codecs.values())

    def codec_for(self, group: Group, param_dtype: torch.dtype) -> Any:
        return precision.low_bits_codec(group) if param_dtype in NARROW_DTYPES else None


LOW_BITS = _LowBitsSpec()


@functools.cache
def specs_of(kernel: Kernel) -> tuple[StateSpec, ...]:
    pairs = zip(kernel.states, kernel.codecs, strict=True)
    return tuple(
        StateSpec(name, x == "unsigned_codes", x == "fine_codes", sums_for_long=x == "floats")
        for name, x in pairs
    )


def format_of(specs: Sequence[StateSpec], group: Group, param_dtype: torch.dtype) -> Format:
    """The one that the group's options call for, with these states of a rule."""
    every = [(spec, spec.codec_for(group, param_dtype)) for spec in (*specs, LOW_BITS)]
    stochastic = precision.rounded_dtypes(group, [param_dtype])
    is_narrow = [
        spec.sums_for_long and x.arrays[0].dtype == torch.bfloat16 for spec, x in every[:-1]
    ]
    if any(is_narrow) and torch.bfloat16 not in stochastic:
        stochastic = [torch.bfloat16, *stochastic]
    return Format(
        [codec for _, codec in every[:-1]],
        every[-1][1],
        stochastic,
        [key for spec, codec in every for key in spec.other_keys(codec)],
    )
