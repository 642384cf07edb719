"""Float32 weights into an optimizer's masters or extra bits, and out of them again."""

from collections.abc import Mapping
from typing import Any

import torch

from .._checks import NARROW_DTYPES, dtype_text, refuse
from ..portable import encodings
from ..swap._memory import row_major_blocks
from . import _conversion, _encoding, _shards
from ._checkpoint import State, check_like
from ._scales import RUN
from ._values import Group


def _entries(owner: str, model: torch.nn.Module, groups: Mapping[torch.Tensor, Group]) -> Any:
    """The model's `state_dict`, with the parameters themselves in it."""
    if not isinstance(model, torch.nn.Module):
        refuse(owner, "model", "a torch.nn.Module", type(model).__name__)
    entries = model.state_dict(keep_vars=True)
    if not any(isinstance(value, torch.Tensor) and value in groups for value in entries.values()):
        refuse(owner, "model", "one with parameters of this optimizer", "one with none")
    return entries


def checked_weights(
    owner: str,
    model: torch.nn.Module,
    weights: Mapping[str, torch.Tensor],
    groups: Mapping[torch.Tensor, Group],
) -> dict[torch.Tensor, torch.Tensor]:
    """The new value of each parameter that the model and the optimizer share."""
    if not isinstance(weights, Mapping):
        refuse(owner, "weights", "a model's state_dict", type(weights).__name__)
    values = {}
    first_names: dict[torch.Tensor, str] = {}
    for name, param in _entries(owner, model, groups).items():
        if isinstance(param, torch.Tensor) and param in groups:
            first_names.setdefault(param, name)
            if name in weights:  # a tied weight may be stored under one of its names only
                values[param] = value = weights[name]
                check_like(owner, f"weights[{name!r}]", value, param)
                if _encoding.low_bits_of(param, groups[param]) and value.dtype in NARROW_DTYPES:
                    expected = "float32 (take the state_dict before the model is cast)"
                    refuse(owner, f"weights[{name!r}]", expected, dtype_text(value.dtype))
    for param, name in first_names.items():
        if param not in values:
            refuse(owner, "weights", f"the key {name!r}", f"{len(weights)} others")
    if not any(_encoding.low_bits_of(param, groups[param]) for param in values):
        expected = (
            "16-bit parameters and master_weights=True or extra_weight_bits (cast the model first)"
        )
        refuse(owner, "model", expected, "no parameter with a master")
    return values


def set_weight(param: torch.Tensor, state: State, value: torch.Tensor) -> None:
    value = _shards.split_like(param, value.detach())
    if _shards.is_sharded(param):
        value = _shards.local_grad(param, value)
    weight, low_bits = _shards.local(param), _low_bits_in(state)
    for block in row_major_blocks(weight.shape, RUN):
        weight[block] = value[block] if low_bits is None else _keep(value[block], low_bits[block])
    torch.autograd.graph.increment_version(param)  # a DTensor's is not its shard's


def _low_bits_in(state: State) -> torch.Tensor | None:
    return next((_shards.local(state[name]) for name in _encoding.LOW_BITS if name in state), None)


def _keep(values: torch.Tensor, low_bits: torch.Tensor) -> torch.Tensor:
    """Writes the masters or extra bits of these values, and returns what goes to the weights."""
    if low_bits.is_floating_point():
        return low_bits.copy_(values)
    whole = values.float()
    if low_bits.dtype == torch.int16:  # to stay exact, a tie must go away from 0
        weight, extra = encodings.split(whole, torch.int16)
    else:
        weight = whole.bfloat16()
        extra = encodings.remainder(whole, weight, torch.int8)
    low_bits.copy_(extra)
    return weight


def _whole(weight: torch.Tensor, low_bits: torch.Tensor) -> torch.Tensor:
    if low_bits.is_floating_point():  # Note [Stale masters] in csrc/ops/common/element.h
        return torch.where(low_bits.to(weight.dtype) == weight, low_bits, weight.float())
    if low_bits.dtype == torch.int16:
        return encodings.join(weight, low_bits)
    return _conversion.as_master(weight, low_bits)


def _widened(param: torch.Tensor, low_bits: torch.Tensor | None) -> torch.Tensor:
    weight = _shards.local(param.detach())
    wide = weight.float()
    if low_bits is not None:
        for block in row_major_blocks(weight.shape, RUN):
            wide[block] = _whole(weight[block], low_bits[block].to(weight.device))
    return _shards.spread_like(param.detach(), wide)


def float32_entries(
    owner: str,
    model: torch.nn.Module,
    groups: Mapping[torch.Tensor, Group],
    states: Mapping[torch.Tensor, State],
) -> dict[str, Any]:
    entries = _entries(owner, model, groups)
    done: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
    for name, value in entries.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value not in done and value.dtype in NARROW_DTYPES:
            done[value] = _widened(value, _low_bits_in(states.get(value, {})))
        entries[name] = done.setdefault(value, value.detach())
    return entries
