"""What a checkpoint would silently cost the optimizer that loads it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .._checks import FLOAT_DTYPES, dtype_text
from .._codecs import MASTER
from .._codecs.base import Entries
from .._rules.rule_sets import RuleSet
from .._state import precision
from .._state.specs import LOW_BITS
from .._values import Group
from .versions import had_extra_bits

States = Mapping[torch.Tensor, Entries]

_TURNED_OFF = (
    "the checkpoint's options replace this optimizer's, and turn off {}. To keep them and convert "
    "the state, build the optimizer with keep_options=True."
)
_INCOMPLETE = (
    "the checkpoint's options call for state that it lacks: {}. torch.distributed.checkpoint fills "
    "only the tensors that an optimizer has, in their dtypes, so build it with the saved "
    "master_weights, extra_weight_bits and state_dtype; or with keep_options=True, to convert the "
    "state."
)
_NO_PLACE = (
    "the checkpoint has {} for parameters that are not of 16 bits here, and they are dropped. To "
    "keep their bits, give the model the saved run's fp32_state_dict()."
)
_STARTS_ANEW = (
    "the checkpoint has no {} for parameters that have taken steps, though its options call for "
    "that state. It starts anew."
)
UNCLAIMED = "no group lists the keys {}, so the moments under them go to no parameter."


class Loss(NamedTuple):
    message: str
    subject: str


def of_options(ours: Group, loaded: Group) -> Iterator[Loss]:
    """`loaded` is the group as it will be after the load."""
    if ours["master_weights"] and not loaded["master_weights"]:
        yield Loss(_TURNED_OFF, "master_weights=True")
    if ours["stochastic_rounding"] and not precision.is_stochastic(loaded):
        yield Loss(_TURNED_OFF, "stochastic_rounding=True")
    if ours.get("extra_weight_bits") not in (None, 0, loaded.get("extra_weight_bits")):
        yield Loss(_TURNED_OFF, f"extra_weight_bits={ours['extra_weight_bits']}")
    if had_extra_bits(loaded) and not loaded.get("extra_weight_bits"):
        yield Loss(_INCOMPLETE, "extra bits")
    if ours["state_dtype"] not in (None, loaded["state_dtype"]):
        yield Loss(_TURNED_OFF, f"state_dtype={ours['state_dtype']}")
    asked, got = ours["max_grad_norm"], loaded["max_grad_norm"]
    if asked and (not got or asked < got == math.inf):
        yield Loss(_TURNED_OFF, f"max_grad_norm={asked}")


def of_precision(loaded: Group, as_saved: Group, states: States, rules: RuleSet) -> Iterator[Loss]:
    low_bits = precision.low_bits_codec({"master_weights": False, **as_saved})
    subject = "master weights" if low_bits is MASTER else "extra bits"
    for param, state in states.items():
        keeps_low_bits = low_bits and LOW_BITS.codec_for(loaded, param.dtype)
        had_begun = state["step"] or LOW_BITS.all_in(state)
        if low_bits and had_begun and bool(keeps_low_bits) != (low_bits.key in state):
            yield Loss(_INCOMPLETE if keeps_low_bits else _NO_PLACE, subject)
        demanded = keeps_low_bits or as_saved.get("state_dtype") is not None
        for spec in rules.states_for(loaded, param) if demanded else ():
            dtype, found = spec.dtype_for(loaded, param.dtype), state.get(spec.name)
            is_float = found is not None and dtype in FLOAT_DTYPES
            if is_float and torch.promote_types(dtype, found.dtype) != found.dtype:  # type: ignore[union-attr]
                yield Loss(_INCOMPLETE, f"moments in {dtype_text(dtype)}")


def of_states(loaded: Group, states: States, rules: RuleSet) -> Iterator[Loss]:
    for param, state in states.items():
        for spec in rules.rule_for(loaded, param).states if state["step"] else ():
            if not spec.all_in(state):
                yield Loss(_STARTS_ANEW, spec.name)


def messages(owner: str, found: Sequence[Loss]) -> Iterator[str]:
    """One for each kind of loss, however many groups and parameters it befalls."""
    for message in dict.fromkeys(loss.message for loss in found):
        subjects = dict.fromkeys(loss.subject for loss in found if loss.message == message)
        yield f"{owner}: load_state_dict: {message.format(', '.join(subjects))}"
