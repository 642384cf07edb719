"""Tells a checkpoint's arrays from those of ours that torch.distributed.checkpoint mixes in.

It loads by filling a `state_dict` of the new optimizer. If the checkpoint is in another encoding,
what reaches `load_state_dict` can have arrays that nothing was read into.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from .. import _shards
from .._checks import refuse
from .._codecs import EXTRA_BITS, MASTER, Codec
from .._codecs.base import Entries
from .._state.specs import LOW_BITS, StateSpec
from .._torch.callers import options_of_set_state_dict
from .._values import Group
from .versions import had_extra_bits

_THE_SAME_ENCODING = (
    "a checkpoint in this optimizer's encoding (build it with the saved state_dtype, "
    "master_weights and extra_weight_bits, and convert after the load)"
)


def is_live(saved: Any, live: Any) -> bool:
    """Whether an array of a state dict is the optimizer's own memory."""
    if not (torch.is_tensor(saved) and torch.is_tensor(live)):
        return False
    saved, live = _shards.local(saved), _shards.local(live)
    return saved.numel() > 0 and saved.data_ptr() == live.data_ptr()


def refuse_unfilled(owner: str, name: str) -> NoReturn:
    refuse(owner, "state_dict", _THE_SAME_ENCODING, f"one that had nothing for {name!r}")


def drop(owner: str, saved: dict[str, Any], live: Entries, specs: Sequence[StateSpec]) -> None:
    """With `full_state_dict`, torch adds our own arrays to those of the checkpoint."""
    for spec in (*specs, LOW_BITS):
        keys = [codec.key for codec in spec.all_in(saved)]
        foreign = [key for key in keys if key not in live]
        if foreign and (len(keys) > 1 or spec is LOW_BITS) and _is_a_broadcast():
            # The other ranks have got only the arrays that they have a place for.
            expected = "this optimizer's encoding with broadcast_from_rank0 (convert without it)"
            refuse(owner, "state_dict", expected, foreign[0])
        for key in keys if len(keys) > 1 else ():
            if key in live:
                del saved[key]


def _is_a_broadcast() -> bool:
    options = options_of_set_state_dict()
    return bool(options and options.broadcast_from_rank0) and torch.distributed.get_world_size() > 1


def expect_filled(
    owner: str, saved: Entries, live: Entries, saved_group: Group, specs: Sequence[StateSpec]
) -> None:
    """With `allow_partial_load`, our arrays stay as they were, beside the checkpoint's options."""
    if "format_version" not in saved_group or "state_dtype" not in saved_group:
        return
    for spec in (*specs, LOW_BITS):
        for codec in spec.all_in(saved):
            is_ours = is_live(saved[codec.key], live.get(codec.key))
            if is_ours and not _could_have_been_saved(spec, codec, saved_group):
                refuse_unfilled(owner, codec.key)


def _could_have_been_saved(spec: StateSpec, codec: Codec, group: Group) -> bool:
    if codec is MASTER:
        return not had_extra_bits(group)
    if spec is LOW_BITS:
        bits = group.get("extra_weight_bits") if had_extra_bits(group) else None
        return not group["master_weights"] and (bits is None or codec is EXTRA_BITS.get(bits))
    theirs = spec.codecs.get(spec.dtype_for(group, torch.float32))
    return theirs is not None and theirs.key == codec.key


def expect_no_gaps(owner: str, where: str, saved: Entries, specs: Sequence[StateSpec]) -> None:
    """With flattened keys, torch gives an empty dict for each array of ours that it lacks."""
    for codec in (codec for spec in (*specs, LOW_BITS) for codec in spec.all_in(saved)):
        if isinstance(saved[codec.key], Mapping) and not saved[codec.key]:
            refuse(owner, where, _THE_SAME_ENCODING, f"one that had nothing for {codec.key!r}")
