"""Stochastic rounding with the random bits of csrc/ops/common/rounding.h, in ATen calls."""

from typing import Any, TypeVar

import torch

from .._tensors import memory_order

_WORD = 0xFFFFFFFF
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14

WEIGHT, FIRST_STATE = range(2)

Key = TypeVar("Key", int, torch.Tensor)
Start = tuple[torch.Tensor, torch.Tensor]
"""The `start` and the `key` that `bits_at` takes."""


def _times(x: Any, factor: int) -> Any:
    # The factor read as a signed number gives the same low word and cannot overflow.
    return x * _signed(factor) & _WORD


def _scramble(x: Any, key: Any) -> Any:
    x = (_times(x ^ x >> 16, 0x7FEB352D) + key) & _WORD
    x = _times(x ^ x >> 15, 0x846CA68B)
    return x ^ x >> 16


def positions(param: torch.Tensor) -> torch.Tensor:
    """Each element's place in row-major order."""
    dtype = torch.int32 if param.numel() < 2**31 else torch.int64
    return torch.arange(param.numel(), dtype=dtype, device=param.device).view(param.shape)


def key_moved_on(key: Key, elements: int) -> Key:
    return key >> 32 << 32 | (key + elements) % 2**32


def next_count(count: torch.Tensor) -> torch.Tensor:
    """The step after a float32 count. See `next_count` in csrc/ops/common/step_inputs.h."""
    bits = count.view(torch.int32)
    beyond = (bits & ~0x7FFFFF | bits + 1 & 0x7FFFFF).view(torch.float32)
    return torch.where(count < 2**24, count + 1, beyond)


def start_of(rounding_key: int | torch.Tensor, step: torch.Tensor) -> Start:
    """Of one tensor in one step, or of each item of two vectors."""
    name, count = rounding_key >> 32 & _WORD, step.to(torch.int64) & _WORD
    start = _scramble(name, _scramble(count, 0x85EBCA6B)) + (rounding_key & _WORD)
    return start, _scramble(count, _scramble(name, 0x9E3779B9))


def _signed(word: Any) -> Any:
    return word - (word >> 31 << 32)


def bits_at(places: torch.Tensor, start: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """In int32, whose arithmetic wraps around, and is several times as fast as int64's."""
    spread = (places.int() + _signed(start & _WORD).int()) * _signed(0x85EBCA6B)
    return (spread ^ (spread >> 13 & 0x7FFFF) ^ _signed(key).int()) * _signed(0xC2B2AE35)


def draw(param: torch.Tensor, rounding_key: int, step: torch.Tensor) -> torch.Tensor:
    """32 random bits for each element, counted in the parameter's memory order."""
    order = memory_order(param)
    places = positions(param.permute(order)).permute([*map(order.index, range(param.dim()))])
    return bits_at(places, *start_of(rounding_key, step)).long() & _WORD


def remixed_dither(bits: torch.Tensor) -> torch.Tensor:
    """16 bits that are as good as independent of either half of a draw."""
    return bits.int() * _signed(0x9E3779B1) >> 16 & 0xFFFF


def dither_for(role: int, bits: torch.Tensor) -> torch.Tensor:
    """16 bits of a draw, for the weight or for one of the states."""
    if role > FIRST_STATE:
        return remixed_dither(bits)
    return ((bits >> 16 if role == WEIGHT else bits) & 0xFFFF).to(torch.int32)


def round_stochastically(
    value: torch.Tensor, dtype: torch.dtype, dither: torch.Tensor
) -> torch.Tensor:
    """float32 values that `dtype`, bfloat16 or float16, holds exactly if they are in its range."""
    is_in_range = value.abs() < torch.finfo(dtype).max
    if dtype == torch.bfloat16:
        return ((value.view(torch.int32) + dither * is_in_range) & -0x10000).view(torch.float32)
    lift = (value.abs() < _SMALLEST_NORMAL_FLOAT16).float() * _SMALLEST_NORMAL_FLOAT16
    carried = (value.abs() + lift).view(torch.int32) + (dither >> 3)
    rounded = ((carried & -0x2000).view(torch.float32) - lift).copysign(value)
    return torch.where(is_in_range, rounded, value)
