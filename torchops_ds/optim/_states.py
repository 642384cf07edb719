"""Makes the entries of `optimizer.state`: the encoding names the arrays, and the store has them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._stores.memory import Need, Store
from . import _encoding, _shards
from ._checkpoint import Checkpoint, State
from ._encoding import MASTER
from ._family import Family
from ._values import Group

Member = tuple[torch.Tensor, Group]


class _Order(NamedTuple):
    state: State
    name: str
    param: torch.Tensor
    dtype: torch.dtype
    value: Any


def _deliver(store: Store, orders: Sequence[_Order]) -> None:
    """Nothing changes unless all can be made."""
    counts, arrays = (
        [o for o in orders if (o.name == "step") is wanted] for wanted in (True, False)
    )
    scalars = {
        device: torch.empty((), device=device) for device in {o.param.device for o in counts}
    }
    made = store.make_counts([Need(scalars[o.param.device], o.dtype, o.value) for o in counts])
    needs = [Need(_shards.local(o.param), o.dtype, _shard_of(o.param, o.value)) for o in arrays]
    made += map(_shards.spread_like, [order.param for order in arrays], store.make(needs))
    for order, tensor in zip([*counts, *arrays], made, strict=True):
        order.state[order.name] = tensor


def _shard_of(param: torch.Tensor, value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    sharded = _shards.is_sharded(param) and _shards.is_sharded(value)
    return _shards.local_grad(param, value.detach()) if sharded else value.detach()


def complete(store: Store, family: Family, members: Iterable[Member], states: Any) -> None:
    """Give each parameter the state that it lacks."""
    orders = []
    for param, group in members:
        state, names = states[param], family.rule_of(group).states
        begins = not family.has_counts and any(name not in state for name in names)
        if "step" not in state or begins:
            orders.append(_Order(state, "step", param, torch.float32, 0.0))
        for name, dtype in _encoding.arrays(param, group, names, {}).items():
            if name not in state:
                value = param if name == MASTER else family.first_value(group)
                orders.append(_Order(state, name, param, dtype, value))
    _deliver(store, orders)


def adopt(store: Store, family: Family, members: Iterable[Member], states: Any) -> bool:
    """Copy to the store what it cannot take where it lies. Returns whether there was any."""
    orders = [
        _Order(state, name, param, state[name].dtype, state[name])
        for param, _ in members
        for state in [states.get(param, {})]
        for name in (*family.states, MASTER)
        if name in state
        and state[name].shape == param.shape
        and not store.takes(_shards.local(state[name]), _shards.local(param))
    ]
    if orders:
        _deliver(store, orders)
    return bool(orders)


def restore(store: Store, family: Family, checkpoint: Checkpoint, live: Any) -> dict[Any, State]:
    """Copies of the checkpoint's states, each in the dtypes that its group calls for."""
    restored, orders = {}, []
    for group, states in zip(checkpoint.groups, checkpoint.states, strict=True):
        for param, saved in states.items():
            names = [name for name in family.states if name in saved]
            arrays = _encoding.arrays(param, group, names, {})
            state = restored[param] = {"step": None, **arrays, **saved}
            if MASTER not in arrays:
                state.pop(MASTER, None)
            orders.append(_Order(state, "step", param, torch.float32, saved["step"]))
            for name, dtype in arrays.items():
                value = saved.get(name, param)
                # A distributed checkpoint is read into the live state, which needs no second file.
                if not _is_live_in_a_file(store, value, live.get(param, {}).get(name), dtype):
                    orders.append(_Order(state, name, param, dtype, value))
    _deliver(store, orders)
    return restored


def _is_live_in_a_file(store: Store, saved: torch.Tensor, live: Any, dtype: torch.dtype) -> bool:
    if not (store.on_host and torch.is_tensor(live) and saved.dtype == dtype):
        return False
    place = store.locate(_shards.local(saved))
    return place is not None and place == store.locate(_shards.local(live))


def arrays_in(states: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Each tensor of these states; of a DTensor, the very tensor that is its shard."""
    for state in states:
        for value in state.values() if isinstance(state, Mapping) else ():
            if isinstance(value, torch.Tensor):
                yield _shards.local(value)
