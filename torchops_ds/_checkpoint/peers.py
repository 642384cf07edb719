"""Gives the states that bitsandbytes' and torchao's 8-bit Adam have saved our keys."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _shards
from .._codecs.imported import TableCodes
from .._state.entries import State
from .._state.specs import StateSpec

_BITSANDBYTES_KEYS = {"exp_avg": "1", "exp_avg_sq": "2"}
_BITSANDBYTES_WRAPPER = "__bnb_optimizer_quant_state__"


def translated(saved: State, specs: Sequence[StateSpec]) -> State:
    """Any other state comes back as it is."""
    state = {**saved}
    state.update(state.pop(_BITSANDBYTES_WRAPPER, {}))
    is_bitsandbytes_adam = "state1" in state and "state2" in state
    for spec in specs:
        if is_bitsandbytes_adam and spec.name in _BITSANDBYTES_KEYS:
            state[spec.name] = _from_bitsandbytes(state, _BITSANDBYTES_KEYS[spec.name])
        elif type(_shards.local(state.get(spec.name))).__module__.startswith("torchao."):
            state[spec.name] = _from_torchao(state[spec.name])
        if isinstance(state.get(spec.name), TableCodes):
            state[spec.codecs["imported"].key] = state.pop(spec.name)
    if "state2" in state and is_bitsandbytes_adam:  # the rule has no use for a variance
        return saved
    return state


def _from_bitsandbytes(state: State, number: str) -> Any:
    """It keeps a small tensor's state in floats."""
    values, table, scales = (state.pop(key + number, None) for key in ("state", "qmap", "absmax"))
    if table is None or scales is None:
        return values
    # Before 0.44 a block had 2,048 elements. With a single scale, either size means the same.
    is_old = isinstance(values, torch.Tensor) and scales.numel() == -(-values.numel() // 2048)
    return TableCodes(values, table, scales, block=2048 if is_old else 256)


def _from_torchao(value: Any) -> Any:
    local: Any = _shards.local(value)
    if type(local).__name__ == "OptimState8bit":
        return TableCodes(local.codes, local.qmap, local.scale, local.block_size)
    return _shards.spread_like(value, local.dequantize())
