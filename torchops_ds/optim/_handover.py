"""What a checkpoint would silently cost the optimizer that loads it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._checks import dtype_text
from . import _encoding
from ._family import Family
from ._values import Group, had_extra_bits

OPTIONS = (
    "master_weights",
    "extra_weight_bits",
    "state_dtype",
    "stochastic_rounding",
    "rounding_seed",
    "max_grad_norm",
)
"""Those that `keep_options` keeps."""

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


def losses(
    ours: Group,
    loaded: Group,
    states: Mapping[torch.Tensor, Mapping[str, Any]],
    state_names: Sequence[str],
    as_saved: Group,
) -> Iterator[Loss]:
    if ours["master_weights"] and not loaded["master_weights"]:
        yield Loss(_TURNED_OFF, "master_weights=True")
    if ours["stochastic_rounding"] and not _encoding.is_stochastic(loaded):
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

    for param, state in states.items():
        low_bits = _encoding.low_bits_name({"master_weights": False, **as_saved})
        subject = "master weights" if low_bits == _encoding.MASTER else "extra bits"
        with_master = low_bits and _encoding.low_bits_of(param, loaded)
        if with_master and low_bits not in state:
            yield Loss(_INCOMPLETE, subject)
        if low_bits and not with_master and low_bits in state:
            yield Loss(_NO_PLACE, subject)
        dtype = _encoding.state_dtype(param.dtype, loaded)
        found = [state[name].dtype for name in state_names if name in state]
        demanded = with_master or as_saved.get("state_dtype") is not None
        if demanded and any(torch.promote_types(dtype, each) != each for each in found):
            yield Loss(_INCOMPLETE, f"moments in {dtype_text(dtype)}")


def states_that_start_anew(
    group: Group, states: Mapping[torch.Tensor, Mapping[str, Any]], family: Family
) -> Iterator[Loss]:
    for param, state in states.items():
        for name in family.rule_of(group, param).states if state["step"] else ():
            if name not in state and not _encoding.codes_in(state, name):
                yield Loss(_STARTS_ANEW, name)


def messages(owner: str, found: Sequence[Loss]) -> Iterator[str]:
    """One for each kind of loss, however many groups and parameters it befalls."""
    for message in dict.fromkeys(loss.message for loss in found):
        subjects = dict.fromkeys(loss.subject for loss in found if loss.message == message)
        yield f"{owner}: load_state_dict: {message.format(', '.join(subjects))}"
