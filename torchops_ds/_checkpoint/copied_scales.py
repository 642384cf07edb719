"""Watches the scales that a `state_dict` has handed out in a form that can be sharded anew.

Those are copies, while the codes beside them are the live ones. So a step leaves such a state dict
with the codes of one moment and the scales of another, and `dcp.load` into it changes the live
codes without the live scales.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .. import _shards
from .._codecs import Codec
from .._codecs.base import Entries
from .._codecs.scale_tables import STALE
from .._torch.tensors import version
from . import placeholders


class _Copy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = _shards.local(tensor)
        self.note_version()

    def note_version(self) -> None:
        self._version = version(self.tensor)

    def was_written(self) -> bool:
        return version(self.tensor) != self._version


class _Watched(NamedTuple):
    param: torch.Tensor
    codes_key: str
    codes: torch.Tensor
    scales: _Copy
    step: _Copy


class CopiedScales:
    def __init__(self) -> None:
        self._watched: list[_Watched] = []

    @torch.inference_mode(False)  # there a tensor has no version
    def make(self, param: torch.Tensor, state: Entries, codecs: Iterable[Codec]) -> dict[str, Any]:
        """The entries that take the place of the count, and of these codecs' scales."""
        copies = {"step": state["step"].clone()}
        for codec in codecs:
            for key, table in codec.shardable(state, param).items():
                copies[key], pair = table, (_Copy(table), _Copy(copies["step"]))
                self._watched.append(_Watched(param, codec.key, state[codec.key], *pair))
        return copies

    def expect_filled(self, owner: str, saved_states: Iterable[Any]) -> None:
        """Raise if `dcp.load` has found a parameter's count and missed its scales."""
        missed = {
            id(each.scales.tensor)
            for each in self._watched
            if each.step.was_written() and each.scales.tensor.numel()
            if not each.scales.was_written()
        }
        for state in saved_states if missed else ():
            for name, value in state.items() if isinstance(state, Mapping) else ():
                if id(_shards.local(value)) in missed:
                    placeholders.refuse_unfilled(owner, name)

    def note_a_load(self) -> None:
        """What was read into the copies has been handed back."""
        for each in self._watched:
            each.scales.note_version()
            each.step.note_version()

    def before_step(self, owner: str, states: Mapping[torch.Tensor, Any]) -> None:
        """Mark the scales whose codes may now change, so that no load takes them."""
        if any(each.scales.was_written() for each in self._watched):
            raise RuntimeError(
                f"{owner}: a checkpoint was read into its 8-bit state, but the scales have not "
                "arrived. After dcp.load, call set_state_dict or load_state_dict."
            )
        for each in self._watched:
            live = states.get(each.param, {}).get(each.codes_key)
            if placeholders.is_live(each.codes, live) and not each.codes.is_floating_point():
                each.scales.tensor.fill_(STALE)
        self._watched = []
