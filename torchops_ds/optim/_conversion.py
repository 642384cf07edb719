"""Gives an array the values that a state has in another encoding, a run of elements at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..portable import encodings
from . import _late_weights, _scales, _shards
from ._encoding import FINE_CODES, LOW_BITS, MASTER, SCALES, codes_in
from ._scales import Scales

Values = Callable[[slice], torch.Tensor]
"""Those of a run of a shard's elements, in row-major order."""


def shard_of(param: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    sharded = _shards.is_sharded(param) and _shards.is_sharded(value)
    return _shards.local_grad(param, value.detach()) if sharded else value.detach()


def runs_of(tensor: torch.Tensor) -> Values:
    if tensor.is_contiguous():
        return lambda run: tensor.view(-1)[run]
    return lambda run: tensor.take(torch.arange(run.start, run.stop, device=tensor.device))


def scales_in(source: Mapping[str, Any], name: str) -> Scales:
    found = source[name + SCALES]
    return found if isinstance(found, Scales) else Scales(found)


def state_values(source: Mapping[str, Any], name: str, param: torch.Tensor) -> Values | None:
    if source.get(name) is not None:
        return runs_of(shard_of(param, source[name]))
    found = codes_in(source, name)
    if found is None or name + SCALES not in source:
        return None
    codes, scales = runs_of(shard_of(param, source[found])), scales_in(source, name)
    decode = encodings.decode_fine if found.endswith(FINE_CODES) else encodings.decode
    return lambda run: decode(codes(run), scales.of_elements(run).to(codes(run).device))


def as_master(weight: torch.Tensor, extra: torch.Tensor) -> torch.Tensor:
    """The whole weights, as floats that torch rounds to `weight` again.

    Extra bits can stand for a tie, which torch might break the other way. Such a value moves by
    float32's last place.
    """
    whole = encodings.join(weight, extra)
    return torch.where(whole.bfloat16() == weight, whole, whole.nextafter(weight.float()))


def low_bit_values(source: Mapping[str, Any], name: str, param: torch.Tensor) -> Values | None:
    """For the array `name`, from whichever other one of LOW_BITS there is."""
    other = next((each for each in LOW_BITS if each in source), None)
    if other is None or param.dtype != torch.bfloat16:
        return None
    saved = runs_of(shard_of(param, source[other]))
    weights = runs_of(_shards.local(_late_weights.weight_beside(source, param).detach()))

    def values(run: slice) -> torch.Tensor:
        if name == MASTER:  # see _pending_masters.py
            return as_master(weights(run), saved(run).to(weights(run).device))
        # These do not look at the model, which may be loaded later.
        if other == MASTER:
            whole = saved(run).float()
            return encodings.remainder(whole, whole.bfloat16(), LOW_BITS[name])
        return encodings.resized(saved(run), LOW_BITS[name])

    return values


def _nearest_codes(
    values: torch.Tensor, dtype: torch.dtype, is_fine: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    if is_fine:
        return encodings.encode_fine(
            values, torch.tensor(encodings.HALFWAY_TWICE, device=values.device)
        )
    coarse = encodings.coarsen(values, encodings.HALFWAY)
    return encodings.encode(coarse, dtype, encodings.HALFWAY_BELOW_RANGE)


def fill(array: torch.Tensor, values: Values, scales: torch.Tensor | None, is_fine: bool) -> None:
    """With `scales`, the array gets the nearest codes."""
    flat = array.view(-1) if array.is_contiguous() else array.new_empty(array.numel())
    for run in _scales.runs(len(flat)):
        found = values(run)
        if scales is not None:
            found, of_run = _nearest_codes(found.float(), array.dtype, is_fine)
            scales[run.start // encodings.BLOCK :][: len(of_run)] = of_run
        flat[run] = found
    if not array.is_contiguous():
        array.copy_(flat.view(array.shape))
