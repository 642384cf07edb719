"""Float32 weights into an optimizer's masters or extra bits, and out of them again."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from .. import _shards
from .._checks import NARROW_DTYPES, dtype_text, refuse
from .._codecs import MASTER
from .._codecs.base import RUN, expect_like
from .._state.entries import State
from .._state.specs import LOW_BITS
from .._tensors import in_huge_pages, row_major_blocks
from .._values import Group


def _entries(owner: str, model: torch.nn.Module, params: Container[torch.Tensor]) -> Any:
    """The model's `state_dict`, with the parameters themselves in it."""
    if not isinstance(model, torch.nn.Module):
        refuse(owner, "model", "a torch.nn.Module", type(model).__name__)
    entries = model.state_dict(keep_vars=True)
    if not any(isinstance(value, torch.Tensor) and value in params for value in entries.values()):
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
                expect_like(owner, f"weights[{name!r}]", value, param, MASTER.arrays[0])
                if LOW_BITS.codec_for(groups[param], param.dtype) and value.dtype in NARROW_DTYPES:
                    expected = "float32 (take the state_dict before the model is cast)"
                    refuse(owner, f"weights[{name!r}]", expected, dtype_text(value.dtype))
    for param, name in first_names.items():
        if param not in values:
            refuse(owner, "weights", f"the key {name!r}", f"{len(weights)} others")
    if not any(LOW_BITS.codec_for(groups[param], param.dtype) for param in values):
        expected = (
            "16-bit parameters and master_weights=True or extra_weight_bits (cast the model first)"
        )
        refuse(owner, "model", expected, "no parameter with a master")
    return values


def set_weight(param: torch.Tensor, state: State, value: torch.Tensor) -> None:
    value = _shards.part_for(param, _shards.split_like(param, value.detach()))
    weight, codec = _shards.local(param), LOW_BITS.found_in(state)
    for block in row_major_blocks(weight.shape, RUN):
        if codec is None:
            weight[block] = value[block]
        else:
            low_bits = _shards.local(state[codec.key])
            weight[block], low_bits[block] = codec.imported(value[block].float())
    torch.autograd.graph.increment_version(param)  # a DTensor's is not its shard's


def widened(param: torch.Tensor, state: State) -> torch.Tensor:
    """A copy with 32 bits at least, and with the low bits in it."""
    weight, codec = _shards.local(param.detach()), LOW_BITS.found_in(state)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    wide = in_huge_pages(torch.empty_like(weight, dtype=dtype))
    for block in row_major_blocks(weight.shape, RUN):
        part = weight[block]
        if codec is not None:
            part = codec.exported(part, _shards.local(state[codec.key])[block].to(weight.device))
        wide[block] = part
    return _shards.spread_like(param.detach(), wide)


def float32_entries(
    owner: str,
    model: torch.nn.Module,
    params: Container[torch.Tensor],
    value_of: Callable[[torch.Tensor], torch.Tensor | None],
    on_cpu: bool,
) -> dict[str, Any]:
    """`value_of` gives an entry's value, or None if the tensor itself has all of it."""
    entries = _entries(owner, model, params)
    done: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
    for name, value in entries.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value not in done:
            if (wide := value_of(value)) is None:
                wide = widened(value, {}) if value.dtype in NARROW_DTYPES else value.detach()
            if on_cpu:
                wide = _shards.gathered(wide).cpu()
            done[value] = wide
        entries[name] = done[value]
    return entries
