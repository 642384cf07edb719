"""The step of all groups as one op. See Note [The packed step] in csrc/ops/entries/layout.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _C, _library
from .._checks import FLOAT_DTYPES, dtype_text
from .._rules.rule import Rule
from .._state import precision, seeds
from .._state.buffers import LOW_BITS
from .._state.codecs import Floats
from .._tensors import PLAIN_TYPES
from .._values import Group
from .context import Context

_FORMAT_OPTIONS = (*precision.OPTIONS, "rounding_seed")
_IMMUTABLE = (type(None), bool, int, str, torch.dtype)
_NOT_NATIVE = "the kernel of the rule's op is not our native one"

Selection = list[tuple[int, int, list[int]]]
"""Some groups in rising order: each one's number, that of its first parameter, and some indices."""


def chosen_in(some: Selection) -> list[tuple[int, list[int]]]:
    return [(number, indices) for number, _, indices in some]


class PackedCall(NamedTuple):
    """The leading arguments of `_packed_step_`."""

    kernel: int
    params: list[torch.Tensor]
    grads: list[Any]
    packs: list[torch.Tensor]
    layout: torch.Tensor
    settings: torch.Tensor
    scalars: list[torch.Tensor]


class StateKeys(NamedTuple):
    """Tells gather.cpp what to look for in a parameter's state."""

    states: list[str]
    scales: list[str]
    low_bits: str | None
    dtype: str | None
    """A state in another float dtype must be converted."""
    outdated: list[str]
    """So must one with any of these keys."""


class GroupFormat(NamedTuple):
    keys: dict[str, StateKeys]
    """By the name of the parameter's dtype."""
    stochastic: bool
    streams: list[int]


class Packer:
    """Finds an optimizer's packed call. The walk over the parameters is in gather.cpp."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._gatherers: dict[str, _C.Gatherer] = {}
        self._native: dict[tuple[str, torch.device], bool] = {}

    def find(
        self, gradients: _C.Gradients = _C.Gradients.NEEDED, some: Selection | None = None
    ) -> PackedCall | str:
        """The call for all parameters or for `some`, or else why there is none.

        It makes the state that is missing.
        """
        context = self._context
        groups = context.groups if some is None else [context.groups[n] for n, _, _ in some]
        if isinstance(rule := self._one_rule(groups), str):
            return rule
        if (found := self._gather(rule, gradients, some)) is None:
            context.create_state(context.with_gradients() if some is None else chosen_in(some))
            found = self._gather(rule, gradients, some)
        if not isinstance(found, tuple):
            return found or "a state is incomplete"
        params, grads, packs, *tables, scalars = found
        if not self._is_native(rule, params[0].device):
            return _NOT_NATIVE
        layout, settings = (torch.frombuffer(table, dtype=torch.uint8) for table in tables)
        return PackedCall(rule.kernel.number, params, grads, packs, layout, settings, scalars)

    def foresee(self, params: Sequence[torch.Tensor]) -> str:
        """Why there will be no call for these parameters, as far as that shows without state."""
        if isinstance(rule := self._one_rule(self._context.groups), str):
            return rule
        if any(type(param) not in PLAIN_TYPES for param in params):
            return "a parameter is a DTensor, or of another subclass"
        if len(devices := {param.device for param in params}) > 1:
            return "parameters are on several devices"
        return "" if all(self._is_native(rule, device) for device in devices) else _NOT_NATIVE

    def _one_rule(self, groups: Sequence[Group]) -> Rule | str:
        rules = self._context.rules
        rule = rules.rule_of_group(groups[0])
        if self._context.store.on_host:
            return "the state is on the host"
        if rule is None or rule.op != rule.kernel.op:
            return "no one kernel serves every parameter"
        if len(rules.rules) > 1 and any([rules.rule_of_group(each) is not rule for each in groups]):
            return "the groups have different rules"
        return rule

    def _gather(self, rule: Rule, gradients: _C.Gradients, some: Selection | None) -> Any:
        context = self._context
        if some is None:  # else the time would depend on the other parameters
            context.tidy()
        if rule.name not in self._gatherers:
            self._gatherers[rule.name] = _C.Gatherer(rule.kernel.number, _FORMAT_OPTIONS)
        dicts = context.groups, context.state, context.store.packs()
        return self._gatherers[rule.name].gather(*dicts, self._describe, some, gradients)

    def _describe(self, group: Group, first_number: int) -> GroupFormat | None:
        """gather.cpp keeps the answer for as long as the group has the same objects."""
        if not all(type(group.get(name)) in _IMMUTABLE for name in _FORMAT_OPTIONS):
            return None
        precision.check_group(self._context.name, group)
        seeds.check(self._context.name, seed := group["rounding_seed"])
        rule, keys = self._context.rules.rule_of_group(group), {}
        assert rule is not None
        for dtype in FLOAT_DTYPES:
            *codecs, low_bits = wanted = [
                b.codec_for(group, dtype) for b in (*rule.buffers, LOW_BITS)
            ]
            if not all(codec.is_native for codec in codecs):
                return None
            pairs = zip((*rule.buffers, LOW_BITS), wanted, strict=True)
            keys[dtype_text(dtype)] = StateKeys(
                states=[codec.key for codec in codecs],
                scales=[array.key for codec in codecs for array in codec.arrays[1:]],
                low_bits=low_bits and low_bits.key,
                dtype=next(
                    (dtype_text(c.arrays[0].dtype) for c in codecs if type(c) is Floats), None
                ),
                outdated=[key for buffer, codec in pairs for key in buffer.other_keys(codec)],
            )
        indices = range(len(group["params"]))
        streams = [seeds.stream_of(seed, index, first_number + index) for index in indices]
        return GroupFormat(keys, precision.is_stochastic(group), streams)

    def _is_native(self, rule: Rule, device: torch.device) -> bool:
        """A vendor's kernel for the rule's op must be the one that runs."""
        if (known := self._native.get((rule.name, device))) is None:
            ops = (rule.kernel.op, "grad_norm")
            known = all(_library.has_native_kernel(op, device) for op in ops)
            self._native[rule.name, device] = known
        return known
