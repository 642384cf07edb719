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
        arrays = _encoding.arrays(param, group, names)
        lacking = [name for name in arrays if state.get(name) is None]
        begins = not set(lacking).isdisjoint(names)
        if "step" not in state or (begins and not family.has_counts):
            taken = bool(names) and not begins and not family.has_counts
            orders.append(_Order(state, "step", param, torch.float32, float(taken)))
        for name in lacking:
            value = param if name == MASTER else family.first_value(group)
            orders.append(_Order(state, name, param, arrays[name], value))
    _deliver(store, orders)


def adopt(store: Store, family: Family, params: Iterable[torch.Tensor], states: Any) -> bool:
    """Copy to the store what it cannot take where it lies. Returns whether there was any."""
    orders = []
    for param in params:
        state, like = states.get(param, {}), _shards.local(param)
        if "step" in state and state["step"].device != param.device:
            orders.append(_Order(state, "step", param, torch.float32, float(state["step"])))
        for name in (*family.states, MASTER):
            array = state.get(name)
            fits = array is not None and array.shape == param.shape
            if fits and not store.takes(_shards.local(array), like):
                orders.append(_Order(state, name, param, array.dtype, array))
    if orders:
        _deliver(store, orders)
    return bool(orders)


def restore(store: Store, family: Family, checkpoint: Checkpoint, live: Any) -> dict[Any, State]:
    """Copies of the checkpoint's states, each in the dtypes that its group calls for."""
    restored, orders = {}, []
    for group, states in zip(checkpoint.groups, checkpoint.states, strict=True):
        for param, saved in states.items():
            names = [name for name in family.states if name in saved]
            arrays = _encoding.arrays(param, group, names)
            state = restored[param] = {"step": None, **arrays, **saved}
            if MASTER not in arrays:
                state.pop(MASTER, None)
            # A distributed checkpoint is read into the live state, which needs no second file.
            now = live.get(param, {})
            kept = [
                n for n in arrays if _is_live_in_a_file(store, saved.get(n), now.get(n), arrays[n])
            ]
            if kept and now.get("step") == saved["step"]:
                state["step"] = now["step"]
            else:
                orders.append(_Order(state, "step", param, torch.float32, saved["step"]))
            for name in (name for name in arrays if name not in kept):
                orders.append(_Order(state, name, param, arrays[name], saved.get(name, param)))
    _deliver(store, orders)
    return restored


def _is_live_in_a_file(store: Store, saved: Any, live: Any, dtype: torch.dtype) -> bool:
    if not (store.on_host and torch.is_tensor(live) and saved is not None and saved.dtype == dtype):
        return False
    place = store.locate(_shards.local(saved))
    return place is not None and place == store.locate(_shards.local(live))


def arrays_in(states: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Each tensor of these states; of a DTensor, the very tensor that is its shard."""
    for state in states:
        for value in state.values() if isinstance(state, Mapping) else ():
            if isinstance(value, torch.Tensor):
                yield _shards.local(value)
