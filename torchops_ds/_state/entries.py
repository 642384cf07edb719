"""Makes and converts the entries of `optimizer.state`. Codecs name the arrays; a store has them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _shards
from .._codecs import Array, Codec
from .._codecs.base import Entries, Reader, runs_of
from .._operands import Format
from .._stores.memory import Need, Store
from .._tensors import HOST
from .._values import Group
from .on_host import HostState
from .specs import LOW_BITS, StateSpec, format_of

State = dict[str, Any]

STEP = Array("step", torch.float32, shape=lambda _: ())


class StateRequest(NamedTuple):
    """A parameter, and all that decides what its state is."""

    param: torch.Tensor
    group: Group
    states: Sequence[StateSpec]
    sequence: int
    """Names its random bits."""
    first_value: float = 0.0
    """Of every element of a new state."""

    def format(self) -> Format:
        return format_of(self.states, self.group, self.param.dtype)


class _Order(NamedTuple):
    state: State
    param: torch.Tensor
    array: Array
    value: torch.Tensor | float
    row_major: bool

    def need(self) -> Need:
        like, value = _shards.local(self.param), self.value
        if not self.array.is_like_param():
            beside = like.shape if self.array.shape is None else self.param.shape
            like = torch.empty((), device=like.device).expand(self.array.shape_beside(beside))
        elif self.row_major:
            like = in_row_major_order(like)
        value = _shards.part_for(self.param, value) if isinstance(value, torch.Tensor) else value
        return Need(like, self.array.dtype, value)


class NewArrays:
    """Takes orders for arrays, and makes them together. No state changes unless all can be made."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.orders: list[_Order] = []
        self._conversions: list[tuple[State, Codec, torch.Tensor, Reader]] = []

    def add(
        self, state: State, param: torch.Tensor, array: Array, value: Any, row_major: bool = False
    ) -> None:
        self.orders.append(_Order(state, param, array, value, row_major))

    def add_state(
        self,
        state: State,
        request: StateRequest,
        spec: StateSpec,
        source: Entries,
        in_place: bool = False,
    ) -> None:
        """Order a state's arrays, with what `source` has of it in any codec.

        `in_place` leaves its large array where it is, unless that must be converted.
        """
        param, group = request.param, request.group
        wanted, found = spec.codec_for(group, param.dtype), spec.found_in(source)
        contents = wanted.copies(source, param) if found and found.key == wanted.key else None
        stays = in_place and contents is not None
        if contents is None:
            values = found and wanted.converted(found, source, param)
            on_host = self._store.on_host
            values = values or wanted.start(param, request.first_value, request.sequence, on_host)
            if callable(values):
                self._conversions.append((state, wanted, param, values))
            contents = [0 if callable(values) else values] * len(wanted.arrays)
        row_major = request.format().block > 1
        for array, value in zip(wanted.arrays, contents, strict=True):
            if array.is_small() or not stays:
                self.add(state, param, array, value, row_major)

    def deliver(self) -> None:
        small = [order for order in self.orders if order.array.is_small()]
        large = [order for order in self.orders if not order.array.is_small()]
        tensors = self._store.make_small([order.need() for order in small])
        tensors += self._store.make([order.need() for order in large])
        made = {(id(o.state), o.array.key): t for o, t in zip(small + large, tensors, strict=True)}
        for state, codec, param, values in self._conversions:
            codec.fill([made[id(state), array.key] for array in codec.arrays], param, values)
        for (state, param, array, *_), tensor in zip(small + large, tensors, strict=True):
            if array is STEP:  # with a version of its own, by which CountWatch sees an edit
                tensor = tensor.data
            # Not by assignment, which a HostState would undo for a count that goes to the device.
            is_spread = array.is_like_param()
            state.update({array.key: _shards.spread_like(param, tensor) if is_spread else tensor})


def in_row_major_order(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with that layout to model arrays on. It need not have the values.

    Blocks are counted in row-major order, so all arrays beside them lie in that order.
    """
    return tensor if tensor.is_contiguous() else tensor.new_empty(()).expand(tensor.shape)


def complete(
    owner: str,
    store: Store,
    requests: Iterable[StateRequest],
    states: Mapping[torch.Tensor, State],
    all_specs: Sequence[StateSpec],
    counts_from_first_state: bool,
    may_draw: bool = True,
) -> None:
    """Give each parameter the state that it lacks, and convert what it has in another codec.

    `all_specs` are those of every rule of the optimizer. With `counts_from_first_state`, a step
    count starts anew whenever the rule's states do. Without `may_draw`, low bits that would start
    at random are left for the first step, which has the seed.
    """
    new, unused, from_weights = NewArrays(store), [], []
    for request in requests:
        param, state = request.param, states[request.param]
        begins = any(spec.found_in(state) is None for spec in request.states)
        if begins:  # another rule's states would not fit the new count
            names = [spec.name for spec in request.states]
            unused += [(state, each.keys) for each in all_specs if each.name not in names]
        # A statistic may join a run that is under way.
        begins = begins and request.states[0].found_in(state) is None
        if state.get("step") is None or (begins and counts_from_first_state):
            has_stepped = counts_from_first_state and bool(request.states) and not begins
            new.add(state, param, STEP, float(has_stepped))
        for spec in (*request.states, LOW_BITS):
            wanted, found = spec.codec_for(request.group, param.dtype), spec.found_in(state)
            is_there = wanted and found and found.key == wanted.key
            waits = spec is LOW_BITS and wanted and wanted.draws and not (found or may_draw)
            if wanted and not waits and (not is_there or wanted.needs_conversion(state)):
                source = {**state, **(found.checked(owner, "state", state, param) if found else {})}
                new.add_state(state, request, spec, source)
                if spec.starts_as_weight and not found:
                    from_weights.append((state, param, wanted))
            unused.append((state, spec.other_keys(wanted)))
    new.deliver()
    for state, keys in unused:
        for key in keys:
            state.pop(key, None)
    for state, param, codec in from_weights:
        start_as_weight(state, param, codec)


def start_as_weight(state: State, param: torch.Tensor, codec: Codec) -> None:
    """An array that is wider than the parameter gets the low bits too."""
    array, low_bits = _shards.local(state[codec.key]), LOW_BITS.found_in(state)
    values = weights = runs_of(param, param)
    if low_bits and array.dtype != param.dtype:
        stored = runs_of(param, state[low_bits.key])

        def values(run: slice) -> torch.Tensor:
            return low_bits.exported(weights(run), stored(run).to(_shards.local(param).device))

    codec.fill([array], param, values)


def adopt(
    store: Store,
    params: Iterable[torch.Tensor],
    states: Any,
    specs_of: Callable[[torch.Tensor], Sequence[StateSpec]],
) -> bool:
    """Copy to the store the arrays that lie elsewhere. Returns whether there were any."""
    new = NewArrays(store)
    for param in params:
        state, like = states.get(param, {}), _shards.local(param)
        device = HOST if store.offloads else like.device
        if not state or (like.is_contiguous() and _all_lie_well(store, state, like, device)):
            continue
        if "step" in state and state["step"].device != device:
            new.add(state, param, STEP, float(state["step"]))
        codecs = [codec for each in (*specs_of(param), LOW_BITS) if (codec := each.found_in(state))]
        row_major = any(codec.block > 1 for codec in codecs)
        like = in_row_major_order(like) if row_major else like
        for array in (array for codec in codecs for array in codec.arrays):
            tensor = state[array.key]
            if array.is_small():
                must_move = tensor.device != device
            else:  # one of another shape is left for the step to refuse
                fits = tensor.shape == array.shape_beside(
                    (like if array.block > 1 else param).shape
                )
                model = like if array.is_like_param() else tensor
                must_move = fits and not store.takes(_shards.local(tensor), model)
            if must_move:
                new.add(state, param, array._replace(dtype=tensor.dtype), tensor, row_major)
    if new.orders:
        new.deliver()
    return bool(new.orders)


def _all_lie_well(store: Store, state: State, like: torch.Tensor, device: torch.device) -> bool:
    """A quick test for the usual step. It needs no codec, so False only means "look closer"."""
    shape = like.shape
    for value in state.values():
        if type(value) is not torch.Tensor or value.device != device:
            return False
        is_large = value.shape == shape or value.numel() * 2 >= like.numel() > 2
        if is_large and not store.takes(value, like):
            return False
    return True


def state_for(store: Store, states: Mapping[Any, Any]) -> defaultdict[Any, Any]:
    """What `optimizer.state` is, with these entries, beside that store."""
    kind = HostState if store.on_host else dict
    return defaultdict(kind, {k: kind(v) if isinstance(v, dict) else v for k, v in states.items()})


def arrays_in(states: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Each tensor of these states; of a DTensor, the very tensor that is its shard."""
    for state in states:
        for value in state.values() if isinstance(state, Mapping) else ():
            if isinstance(value, torch.Tensor):
                yield _shards.local(value)
