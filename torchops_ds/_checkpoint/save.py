"""Turns what torch's `state_dict` gives into a checkpoint."""

from typing import Any

import torch

from .. import _shards
from .._checks import dtype_text
from .._codecs import Samples
from .._rules.options import normalized
from .._rules.rule_sets import RuleSet
from .._state.on_host import HostState
from .._torch import callers
from .._torch.dispatcher import map_tensors
from .._values import Group
from .copied_scales import CopiedScales
from .versions import version_of

OPTIONAL_IN_TORCH = "momentum_buffer"
"""Torch's SGD and Muon would start it anew beside our codes, without a word. So it is saved as an
empty dict, on which their step fails, and which a distributed checkpoint does not see."""


def make_storable(
    saved: dict[str, Any], groups: list[Group], rules: RuleSet, copies: CopiedScales, on_host: bool
) -> None:
    """`groups` have the parameters, and the seeds to save."""
    saved["param_groups"] = [
        rules.to_save(_storable({**packed, "rounding_seed": group["rounding_seed"]}))
        for packed, group in zip(saved["param_groups"], groups, strict=True)
    ]
    for key, state in saved["state"].items():
        if isinstance(state, HostState):  # torch.load takes plain dicts only
            saved["state"][key] = dict(state)
    may_be_cut = callers.is_within_distributed_checkpoint()
    is_a_template = may_be_cut and callers.options_of_set_state_dict() is not None
    for packed, group in zip(saved["param_groups"], groups, strict=True):
        if is_a_template:  # torch hands on only the keys that it finds here
            packed.setdefault("extra_weight_bits", 0)
        for key, param in zip(packed["params"], group["params"], strict=True):
            state = saved["state"].get(key, {})
            specs = rules.states_for(group, param) if state else ()
            found = {spec.name: spec.found_in(state) for spec in specs}
            encoded = {
                name: codec
                for name, codec in found.items()
                if codec and (codec.key != name or isinstance(codec, Samples))
            }
            if not encoded:
                continue
            saved["state"][key] = state = {**state}
            if may_be_cut or _shards.is_sharded(param):
                state.update(copies.make(param, state, encoded.values()))
            if OPTIONAL_IN_TORCH in encoded:
                state[OPTIONAL_IN_TORCH] = {}
    if is_a_template and on_host:
        saved["state"] = {key: _on_the_host(state) for key, state in saved["state"].items()}


def _on_the_host(state: Any) -> Any:
    """Torch wants a template on one device, and a file store has its small arrays on another."""
    return map_tensors(
        torch.Tensor,
        lambda x: x if x.is_cpu else _shards.spread_like(x, _shards.local(x).cpu()),
        state,
    )


def _storable(group: Group) -> Group:
    options = normalized(group, group)
    dtype = options["state_dtype"]
    # By name, as torch.distributed.checkpoint cannot gather a torch.dtype.
    options["state_dtype"] = None if dtype is None else dtype_text(dtype)
    return {**options, "format_version": version_of(options)}
