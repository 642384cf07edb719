"""Watches the scales that a `state_dict` has handed out in a form that can be sharded anew.

Those are copies, while the codes beside them are the live ones. So a step leaves such a state dict
with the codes of one moment and the scales of another, and `dcp.load` into it changes the live
codes without the live scales.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch_internals as internals
from . import _placeholders, _scales, _shards
from ._encoding import SCALES, codes_in


class _Copy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = _shards.local(tensor)
        self.note_version()

    def note_version(self) -> None:
        self._version = internals.version(self.tensor)

    def was_written(self) -> bool:
        return internals.version(self.tensor) != self._version


class _Loan(NamedTuple):
    param: torch.Tensor
    codes_name: str
    codes: torch.Tensor
    scales: _Copy
    count: _Copy


class LentScales:
    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    @torch.inference_mode(False)  # there a tensor has no version
    def lend(
        self, param: torch.Tensor, state: Mapping[str, Any], names: Sequence[str]
    ) -> dict[str, torch.Tensor]:
        """What takes the place of the count, and of the scales of the states that have `names`."""
        lent = {"step": state["step"].clone()}
        for name in names:
            lent[name + SCALES] = table = _scales.spread(state[name + SCALES], param)
            if codes := codes_in(state, name):
                self._loans.append(
                    _Loan(param, codes, state[codes], _Copy(table), _Copy(lent["step"]))
                )
        return lent

    def expect_filled(self, owner: str, saved_states: Iterable[Any]) -> None:
        """That `dcp.load` has not found a parameter's count and missed its scales."""
        missed = {
            id(loan.scales.tensor)
            for loan in self._loans
            if loan.count.was_written() and loan.scales.tensor.numel()
            if not loan.scales.was_written()
        }
        for state in saved_states if missed else ():
            for name, value in state.items() if isinstance(state, Mapping) else ():
                if id(_shards.local(value)) in missed:
                    _placeholders.refuse_unfilled(owner, name)

    def note_a_load(self) -> None:
        """What was read into the copies has been handed back."""
        for loan in self._loans:
            loan.scales.note_version()
            loan.count.note_version()

    def end(self, owner: str, states: Mapping[torch.Tensor, Any]) -> None:
        """Before a step. Scales whose codes may now change are marked, so that no load takes them."""
        if any(loan.scales.was_written() for loan in self._loans):
            raise RuntimeError(
                f"{owner}: a checkpoint was read into its 8-bit state, but the scales have not "
                "arrived. After dcp.load, call set_state_dict or load_state_dict."
            )
        for loan in self._loans:
            if _placeholders.is_live(loan.codes, states.get(loan.param, {}).get(loan.codes_name)):
                loan.scales.tensor.fill_(_scales.STALE)
        self._loans = []
