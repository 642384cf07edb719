"""What is remembered for each parameter, whichever codec stores it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._checks import NARROW_DTYPES
from .._declarations import Kernel
from .._values import Group
from . import precision
from .codecs import EXTRA_BITS, MASTER, Array, Codec, Floats, Imported, StateCodec
from .codecs.base import Entries, Shape


class Buffer:
    """One thing that a rule remembers, such as a momentum.

    Args:
        name: its key in `optimizer.state[param]`, when it is stored as floats.
        never_negative: a codec need spend no bit on its sign.
        needs_precision: a codec should give up range for bits of mantissa.
        shape: makes it a statistic, and gives its shape from the parameter's. A statistic has
            32 bits at least, and every rank has all of it.
        is_wide: it has 32 bits at least, whatever the options say.
    """

    def __init__(
        self,
        name: str,
        never_negative: bool = False,
        needs_precision: bool = False,
        shape: Shape | None = None,
        is_wide: bool = False,
    ) -> None:
        self.is_wide = is_wide
        self.name, self.never_negative, self.needs_precision = name, never_negative, needs_precision
        wide = shape and Floats(Array(name, torch.float64, shape=shape))
        usual = shape and Floats(Array(name, torch.float32, shape=shape))
        self.codecs: dict[Any, Any] = {
            dtype: (wide if dtype == torch.float64 else usual) or codec
            for kind in StateCodec.kinds
            for dtype in kind.state_dtypes
            if (codec := kind.offered_for(self, dtype))
        }
        """For each value of `state_dtype`, and for what other libraries have saved."""
        self.codecs["imported"] = Imported(name)

    def codec_for(self, group: Group, param_dtype: torch.dtype) -> Any:
        """The codec that the group's options call for."""
        dtype = precision.state_dtype(group, param_dtype)
        return self.codecs[torch.float32 if self.is_wide and dtype != torch.float64 else dtype]

    def keys(self) -> list[str]:
        """Every key that it can have in a state."""
        return [array.key for codec in self.codecs.values() for array in codec.arrays]

    def other_keys(self, wanted: Codec | None) -> list[str]:
        """Those that a state does not have once it is in the `wanted` codec."""
        own = [] if wanted is None else [array.key for array in wanted.arrays]
        return [key for key in self.keys() if key not in own]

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


class _LowBitsBuffer(Buffer):
    """Every rule has this one. Its codec is None for a parameter that keeps no low bits."""

    def __init__(self) -> None:
        self.name, self.codecs = "low bits", {"master": MASTER, **EXTRA_BITS}

    def codec_for(self, group: Group, param_dtype: torch.dtype) -> Any:
        return precision.low_bits_codec(group) if param_dtype in NARROW_DTYPES else None


LOW_BITS = _LowBitsBuffer()


@functools.cache
def buffers_of(kernel: Kernel) -> tuple[Buffer, ...]:
    states = zip(kernel.states, kernel.never_negative, strict=True)
    return tuple(Buffer(name, never_negative, kernel.fine_codes) for name, never_negative in states)


def codecs_for(buffers: Iterable[Buffer], group: Group, param_dtype: torch.dtype) -> list[Codec]:
    """One for each of a rule's buffers, and then that of the low bits, if there are any."""
    every = [buffer.codec_for(group, param_dtype) for buffer in (*buffers, LOW_BITS)]
    return [codec for codec in every if codec is not None]


def is_outdated(
    entries: Entries, buffers: Sequence[Buffer], group: Group, param_dtype: torch.dtype
) -> bool:
    """Whether a state has something in another codec than the group's options call for."""
    for buffer in (*buffers, LOW_BITS):
        wanted = buffer.codec_for(group, param_dtype)
        if any([key in entries for key in buffer.other_keys(wanted)]) or (
            wanted is not None and wanted.needs_conversion(entries)
        ):
            return True
    return False
