"""The plainest store, and what the others share with it.

A store lays many arrays side by side in one flat buffer, called a pack. An op can then be given a
few packs in place of thousands of tensors.

Note [The state is the only record]
A store keeps no list of parameters. It knows where each tensor that it handed out lies, and learns
from `optimizer.state` which of them are still wanted. So users may replace, move and pop entries,
and add, remove or resize parameters, and nothing here goes stale.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._tensors import PLAIN_TYPES, dense_strides, in_huge_pages
from .._torch.tensors import share_as_part_of
from .task import Task

_LARGEST_PACK = 256 << 20  # bounds what moving one costs, and what a stray view keeps alive
_LEAST_ALIVE = 0.75


class Need(NamedTuple):
    """A request for an array with the shape, memory order and device of `like`."""

    like: torch.Tensor
    dtype: torch.dtype
    value: torch.Tensor | float = 0.0

    @property
    def nbytes(self) -> int:
        return self.like.numel() * self.dtype.itemsize

    def on_host(self) -> "Need":
        if self.like.is_cpu:
            return self
        shape, strides = self.like.shape, dense_strides(self.like)
        # Its pages are never touched.
        like = torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu")
        return self._replace(like=like)


class Pack:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.address, self.size, self.used = storage.data_ptr(), storage.nbytes(), 0


class Location(NamedTuple):
    pack: Any
    offset: int


def _can_pack(need: Need) -> bool:
    plain = type(need.like) in PLAIN_TYPES
    return plain and need.nbytes > 0 and (need.like.is_cpu or need.like.is_cuda)


def _await_other_streams(device: torch.device) -> None:
    """Wait before a pack's memory is used again: `record_stream` does nothing on a slice of it."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


class Store:
    """Keeps each array on its parameter's device."""

    on_host = False
    """Whether the state is on the host, wherever the parameters are."""
    offloads = False
    """Whether the kernels run there too."""
    copies_of_the_weights = 0
    """How many tensors of each weight's size it keeps on the host, beside the state."""
    alignment = 64

    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Any, Location] = weakref.WeakKeyDictionary()
        self._places_when_compact = self._places_since = 0
        self._buffers: dict[int, torch.Tensor] = {}
        self._counted = torch.empty(0, device="cpu")

    def make(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        """New arrays. Each has a storage of its own, so that saving one saves no others."""
        made: dict[int, torch.Tensor] = {}
        for device, members in self._shares(needs):
            size = sum(self._room(needs[index].nbytes) for index in members)
            buffer = self._versioned(
                in_huge_pages(torch.empty(size, dtype=torch.uint8, device=device))
            )
            pack = Pack(storage := buffer.untyped_storage())
            if buffer.is_cuda:
                weakref.finalize(storage, _await_other_streams, device).atexit = False
            self._buffers[id(pack)] = buffer
            weakref.finalize(pack, self._buffers.pop, id(pack)).atexit = False
            made.update({index: self._view(pack, storage, needs[index]) for index in members})
        for index, (like, dtype, value) in enumerate(needs):
            if index not in made:
                made[index] = torch.empty_like(like, dtype=dtype, requires_grad=False)
            made[index].copy_(value) if torch.is_tensor(value) else made[index].fill_(value)
        return [made[index] for index in range(len(needs))]

    def make_small(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        """New arrays that no task lists, such as step counts. They lie where the kernels run."""
        return self.make(needs)

    def packs(self) -> list[torch.Tensor]:
        return list(self._buffers.values())

    def place_of_storage(self, tensor: torch.Tensor) -> Location | None:
        """Where the array lies that `tensor` is a view of, if that is one of this store's."""
        return self._places.get(tensor.untyped_storage())

    def locate(self, tensor: torch.Tensor) -> Location | None:
        """Where an array of this store lies. None for any other tensor."""
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return None
        place = self.place_of_storage(tensor)
        return place if place and tensor.data_ptr() == place.pack.address + place.offset else None

    def lies_beside(self, param: torch.Tensor) -> bool:
        """Whether an op can have this parameter and its arrays, all where they are."""
        return not self.on_host

    def takes(self, array: torch.Tensor, like: torch.Tensor) -> bool:
        """Whether a task can have `array` where it lies, beside a tensor `like` this."""
        return True

    def run(self, tasks: Sequence[Task]) -> list[torch.Tensor | None]:
        """Bring each task's weights and state together, run it, and return its result."""
        return [task.update(task.members) for task in tasks]

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """A context around every `run` of one step."""
        return contextlib.nullcontext()

    def needs_compacting(self) -> bool:
        """Whether an array has gone since `compact`, or so many have come that some may be spare.

        Not after every new array, or parameters that come one by one would take quadratic time.
        """
        known = self._places_when_compact + self._places_since
        return len(self._places) != known or self._places_when_compact < _LEAST_ALIVE * known

    def compact(self, arrays: Iterable[torch.Tensor]) -> None:
        """Give back the room of what is not among `arrays`."""
        by_pack = defaultdict(list)
        for array in arrays:
            if place := self.locate(array):
                by_pack[place.pack].append(array)
        for moving in self._to_move(by_pack):
            with contextlib.suppress(OSError, RuntimeError):  # without room, it stays where it is
                copies = self.make([Need(array, array.dtype, array) for array in moving])
                for array, copy in zip(moving, copies, strict=True):
                    array.data = copy  # in place, for whoever else holds the tensor
        alive = {array.untyped_storage() for members in by_pack.values() for array in members}
        self._places = weakref.WeakKeyDictionary({key: self._places[key] for key in alive})
        self._places_when_compact, self._places_since = len(self._places), 0

    def expect_whole(self) -> None:
        """Raise unless the state can be used."""

    def wait_until_idle(self) -> None:
        """Return when nothing is writing to the arrays."""

    def for_load(self, saved: Iterable[torch.Tensor], state: dict[Any, Any]) -> "Store":
        """The store to copy these arrays of a checkpoint to."""
        return self

    def close(self) -> None:
        """End its threads and processes, and remove its files."""

    def _room(self, nbytes: int) -> int:
        return -(-nbytes // self.alignment) * self.alignment

    def _shares(self, needs: Sequence[Need]) -> list[tuple[torch.device, list[int]]]:
        """The needs of each new pack."""
        shares: list[tuple[torch.device, list[int]]] = []
        filling: dict[torch.device, tuple[list[int], int]] = {}
        for index, need in enumerate(needs):
            if _can_pack(need):
                members, size = filling.get(need.like.device, ([], _LARGEST_PACK))
                if size + need.nbytes > _LARGEST_PACK:
                    members, size = [], 0
                    shares.append((need.like.device, members))
                members.append(index)
                filling[need.like.device] = members, size + need.nbytes
        return shares

    def _view(self, pack: Pack, whole: torch.UntypedStorage, need: Need) -> torch.Tensor:
        storage: Any = whole[pack.used : pack.used + need.nbytes]
        if whole.device.type == "cuda":
            share_as_part_of(storage, whole, pack.used)
        self._places[storage] = Location(pack, pack.used)
        self._places_since += 1
        pack.used += self._room(need.nbytes)
        view = torch.empty(0, dtype=need.dtype, device=whole.device)
        return self._versioned(view.set_(storage, 0, need.like.shape, dense_strides(need.like)))

    def _versioned(self, tensor: torch.Tensor) -> torch.Tensor:
        """All share one version counter, so autograd sees a write to a pack in its arrays."""
        alias = self._counted.detach()
        alias.data = tensor
        return alias

    def _to_move(self, by_pack: dict[Any, list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        return [
            arrays
            for pack, arrays in by_pack.items()
            if sum(self._room(array.nbytes) for array in arrays) < _LEAST_ALIVE * pack.used
            and not (arrays[0].is_cuda and torch.cuda.is_current_stream_capturing())
        ]
