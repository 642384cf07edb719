"""Makes the entries of `optimizer.state`: the encoding names the arrays, and the store has them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._stores.memory import HOST, Need, Store
from ..portable.encodings import block_count
from . import _conversion, _encoding, _random_start, _seeds, _shards
from ._batch import first_numbers
from ._checkpoint import Checkpoint, State, checked_arrays
from ._encoding import CODES, EXTRAS, FINE_CODES, LOW_BITS, MASTER, SCALES, codes_in
from ._family import Family
from ._values import Group


class Member(NamedTuple):
    param: torch.Tensor
    group: Group
    stream: int
    """Of its random bits."""


def member_of(group: Group, index: int, first_number: int) -> Member:
    stream = _seeds.stream_of(group["rounding_seed"], index, first_number + index)
    return Member(group["params"][index], group, stream)


class _Order(NamedTuple):
    state: State
    name: str
    param: torch.Tensor
    dtype: torch.dtype
    value: Any
    """A number, a tensor, or the _conversion.Values to fill it with."""
    row_major: bool = False

    @property
    def is_small(self) -> bool:
        """Such a tensor stays where the kernel runs when the arrays are in a file."""
        return self.name == "step" or self.name.endswith(SCALES)

    def need(self) -> Need:
        like, value = _shards.local(self.param), 0 if callable(self.value) else self.value
        if self.is_small:
            shape = () if self.name == "step" else (block_count(like.numel()),)
            return Need(torch.empty((), device=like.device).expand(shape), self.dtype, value)
        like = _encoding.in_row_major_order(like) if self.row_major else like
        return Need(
            like,
            self.dtype,
            _conversion.shard_of(self.param, value) if torch.is_tensor(value) else value,
        )


def _deliver(store: Store, orders: Sequence[_Order]) -> None:
    """Nothing changes unless all can be made."""
    small, arrays = ([o for o in orders if o.is_small is wanted] for wanted in (True, False))
    tensors = store.make_counts([o.need() for o in small]) + store.make([o.need() for o in arrays])
    made = {(id(o.state), o.name): each for o, each in zip(small + arrays, tensors, strict=True)}
    for order in arrays:
        if callable(order.value):
            scales = made.get((id(order.state), _encoding.scales_name(order.name)))
            is_fine = order.name.endswith(FINE_CODES)
            _conversion.fill(made[id(order.state), order.name], order.value, scales, is_fine)
    for order in small + arrays:
        tensor = made[id(order.state), order.name]
        order.state[order.name] = (
            tensor if order.is_small else _shards.spread_like(order.param, tensor)
        )


def _orders(
    store: Store,
    state: State,
    name: str,
    member: Member,
    dtype: torch.dtype,
    source: State,
    first: float,
) -> list[_Order]:
    """For the array `name`, with what `source` has of it in any encoding, or else `first`."""
    param, group, stream = member
    order = _Order(state, name, param, dtype, source.get(name), _encoding.has_codes(group))
    value, own_name = order.value, _encoding.state_of(name)
    if name in LOW_BITS:
        if value is None:
            value = _conversion.low_bit_values(source, name, param)
        if value is None and name == EXTRAS[8]:
            value = _random_start.extra_bits(param, stream, store.on_host)
        elif value is None:
            value = param if name == MASTER else 0
        return [order._replace(value=value)]
    if name == own_name:
        if value is None:
            value = _conversion.state_values(source, name, param) or first
        return [order._replace(value=value)]

    scales = None
    if value is not None and own_name + SCALES in source:
        scales = _conversion.scales_in(source, own_name).of_blocks(_shards.local(param).numel())
    if scales is None:
        value = _conversion.state_values(source, own_name, param) or (
            first and (lambda run: torch.full((run.stop - run.start,), first, device="cpu"))
        )
    return [
        order._replace(value=value),
        _Order(state, own_name + SCALES, param, torch.uint8, 0 if scales is None else scales),
    ]


def complete(
    owner: str, store: Store, family: Family, members: Iterable[Member], states: Any
) -> None:
    """Give each parameter the state that it lacks. What it has in another encoding is converted."""
    orders, unused = [], []
    for member in members:
        param, group, _ = member
        state, names = states[param], family.rule_of(group, param).states
        _encoding.drop_replaced(state, family.states)
        arrays = _encoding.arrays(param, group, family, names)
        begins = any(state.get(name) is None and not codes_in(state, name) for name in names)
        if begins:  # another rule's would not fit the new count
            others = [name for name in family.states if name not in names]
            unused += [(state, n) for name in others for n in (name, *_encoding.replaced_by(name))]
        unused += [(state, name) for name in LOW_BITS if name not in arrays]
        if "step" not in state or (begins and not family.has_counts):
            taken = bool(names) and not begins and not family.has_counts
            orders.append(_Order(state, "step", param, torch.float32, float(taken)))
        if lacking := {n: dtype for n, dtype in arrays.items() if _lacks(state, n, dtype)}:
            given = {name: value for name, value in state.items() if value is not None}
            source = checked_arrays(owner, "state", given, param, family)
            for name, dtype in lacking.items():
                orders += _orders(
                    store, state, name, member, dtype, source, family.first_value(group)
                )
    _deliver(store, orders)
    unused += [
        (order.state, name) for order in orders for name in _encoding.replaced_by(order.name)
    ]
    for state, name in unused:
        state.pop(name, None)


def _lacks(state: State, name: str, dtype: torch.dtype) -> bool:
    if name.endswith(CODES) and _encoding.scales_name(name) not in state:
        return True
    return state.get(name) is None or _encoding.has_other_float_dtype(state[name], name, dtype)


def adopt(store: Store, family: Family, params: Iterable[torch.Tensor], states: Any) -> bool:
    """Copy to the store what it cannot take where it lies. Returns whether there was any."""
    orders, names = [], _encoding.names_of(family.states)
    for param in params:
        state, like = states.get(param, {}), _shards.local(param)
        device = HOST if store.offloads else like.device
        if "step" in state and state["step"].device != device:
            orders.append(_Order(state, "step", param, torch.float32, float(state["step"])))
        scales = [name + SCALES for name in family.states if name + SCALES in state]
        orders += [
            _Order(state, n, param, torch.uint8, state[n])
            for n in scales
            if state[n].device != device
        ]
        like = _encoding.in_row_major_order(like) if scales else like
        for name in names:
            array = state.get(name)
            fits = array is not None and array.shape == param.shape
            if fits and not store.takes(_shards.local(array), like):
                orders.append(_Order(state, name, param, array.dtype, array, bool(scales)))
    if orders:
        _deliver(store, orders)
    return bool(orders)


def restore(store: Store, family: Family, checkpoint: Checkpoint, live: Any) -> dict[Any, State]:
    """Copies of the checkpoint's states, each in the encoding that its group calls for."""
    restored, orders = {}, []
    firsts = first_numbers(checkpoint.groups)
    for group, states, first in zip(checkpoint.groups, checkpoint.states, firsts, strict=False):
        for index, param in enumerate(group["params"]):
            if (saved := states.get(param)) is None:
                continue
            member = member_of(group, index, first)
            names = [name for name in family.states if name in saved or codes_in(saved, name)]
            arrays = _encoding.arrays(param, group, family, names)
            state = restored[param] = {"step": None, **arrays, **saved}
            replaced = [other for name in arrays for other in _encoding.replaced_by(name)]
            for name in {*replaced, *LOW_BITS} - arrays.keys():
                state.pop(name, None)
            own = [
                order
                for name, dtype in arrays.items()
                for order in _orders(store, state, name, member, dtype, saved, 0.0)
            ]
            now = live.get(param, {})
            new = [order for order in own if not _is_live(store, order, now.get(order.name))]
            if len(new) < len(own) and now.get("step") == saved["step"]:
                state["step"] = now["step"]
            else:
                orders.append(_Order(state, "step", param, torch.float32, saved["step"]))
            orders += new
    _deliver(store, orders)
    return restored


def _is_live(store: Store, order: _Order, live: Any) -> bool:
    """A distributed checkpoint is read into the live state. Where room is short, that is kept."""
    saved, is_short = order.value, store.on_host or not order.dtype.is_floating_point
    if not (
        is_short and torch.is_tensor(live) and torch.is_tensor(saved) and saved.dtype == order.dtype
    ):
        return False
    place = store.locate(_shards.local(saved))
    return not order.is_small and place is not None and place == store.locate(_shards.local(live))


def arrays_in(states: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Each tensor of these states; of a DTensor, the very tensor that is its shard."""
    for state in states:
        for value in state.values() if isinstance(state, Mapping) else ():
            if isinstance(value, torch.Tensor):
                yield _shards.local(value)
