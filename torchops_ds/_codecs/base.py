"""What every codec offers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _shards
from .._checks import dtype_text, refuse, shape_text
from .._tensors import row_major_blocks

Entries = Mapping[str, Any]
"""One parameter's state, live or from a checkpoint."""
Reader = Callable[[slice], Tensor]
"""Gives a run of the elements of this rank's shard, in row-major order."""
Shape = Callable[[torch.Size], Sequence[int]]

RUN = 1 << 18
"""Conversions take so many elements at a time, and so their temporaries do not count."""


class Array(NamedTuple):
    """One tensor of a parameter's state. By default it has the parameter's shape."""

    key: str
    dtype: torch.dtype
    block: int = 1
    """If it is over 1, this is a vector with an item for each block of so many elements."""
    shape: Shape | None = None
    """Any other shape, from the parameter's. A step then cannot cut the parameter into pieces."""

    def is_like_param(self) -> bool:
        return self.block == 1 and self.shape is None

    def is_small(self) -> bool:
        """Such an array stays in memory when the others are in a file."""
        return self.block >= 32 or self.shape is not None

    def shape_beside(self, param: torch.Size) -> torch.Size:
        if self.shape is not None:
            return torch.Size(self.shape(param))
        return torch.Size([-(-param.numel() // self.block)]) if self.block > 1 else param


class Codec:
    """Owns the keys, the sizes, the conversion and the checkpoint form of one way to store."""

    name = ""
    """What the ops call it, if the kernels know it. If not, they get a float32 copy."""
    draws = False
    """Whether a step always rounds into it at random."""

    def __init__(self, *arrays: Array, list_name: str = "") -> None:
        self.arrays = arrays
        self.list_name = list_name or f"{arrays[0].key}s"
        """The argument of a rule's own op that takes its first array."""
        self.is_statistic = arrays[0].shape is not None
        self.key = arrays[0].key
        """Tells this codec from the others in a state."""
        self.block = max([array.block for array in arrays])

    def needs_conversion(self, entries: Entries) -> bool:
        """Whether what stands under its keys must be converted before a step."""
        return False

    def start(
        self, param: Tensor, first_value: float, sequence: int, on_host: bool
    ) -> float | Tensor | Reader:
        """The contents of a new state. `sequence` names the parameter's random bits."""
        raise NotImplementedError

    def copies(self, entries: Entries, param: Tensor) -> list[Tensor] | None:
        """What new arrays copy of a state in this codec. None if it must be converted."""
        return [entries[array.key] for array in self.arrays]

    def converted(self, other: Any, entries: Entries, param: Tensor) -> Reader | None:
        """What `write` needs of a state in the codec `other`. None if that is of no use."""
        raise NotImplementedError

    def write(self, arrays: Sequence[Tensor], run: slice, values: Tensor) -> None:
        """Store a run of values in flat arrays."""
        arrays[0][run] = values

    def fill(self, arrays: Sequence[Tensor], param: Tensor, values: Reader) -> None:
        """Store a value for each element of this rank's shard."""
        main, *small = arrays
        if main.is_contiguous():
            for run in runs(_shards.local(param).numel()):
                self.write([main.view(-1), *small], run, values(run))
            return
        start = 0  # a strided array has no blocks
        for part in (main[index] for index in row_major_blocks(main.shape, RUN)):
            flat = part.new_empty(count := part.numel())
            self.write([flat], slice(0, count), values(slice(start, start := start + count)))
            part.copy_(flat.view(part.shape))

    def checked(self, owner: str, where: str, entries: Entries, param: Tensor) -> dict[str, Any]:
        """The first array, sharded like `param`. Raises unless it fits."""
        array, value = self.arrays[0], entries[self.key]
        expect_like(owner, f"{where}[{self.key!r}]", value, param, array)
        if array.shape is not None:  # torch's classes shard what every rank of ours has whole
            return {self.key: _shards.gathered(value)}
        return {self.key: _shards.split_where_it_is(param, value)}

    def from_checkpoint(
        self, owner: str, where: str, entries: Entries, param: Tensor
    ) -> dict[str, Any]:
        """The entries of a checkpoint, checked, in a form that `copies` and `converted` read."""
        return self.checked(owner, where, entries, param)

    def shardable(self, entries: Entries, param: Tensor) -> dict[str, Tensor]:
        """Copies that replace its small arrays in a checkpoint that other ranks may share out."""
        if self.block > 1:
            refuse("state_dict", self.key, "a codec that can be sharded anew", type(self).__name__)
        return {}


class Wishes(Protocol):
    """What a codec may know of a state. See StateSpec."""

    name: str
    never_negative: bool
    needs_precision: bool


class StateCodec(Codec):
    """A codec for a rule's state.

    A subclass need only give `state_dtypes`, `offered_for`, `decode` and `encode`.
    """

    kinds: ClassVar[list[type["StateCodec"]]] = []
    state_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()
    """The values of the option `state_dtype` that choose it."""
    draws = True

    def __init_subclass__(cls) -> None:
        StateCodec.kinds.append(cls)

    @classmethod
    def offered_for(cls, spec: Wishes, state_dtype: torch.dtype) -> "StateCodec | None":
        """The codec for a StateSpec, unless another class serves that one."""
        raise NotImplementedError

    def decode(self, arrays: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The values, as floats of that shape."""
        raise NotImplementedError

    def encode(self, values: Tensor, bits: Tensor | None) -> list[Tensor]:
        """The arrays for float32 values. With 32 random bits for each, or else to nearest."""
        raise NotImplementedError

    def values(self, entries: Entries, param: Tensor) -> Reader:
        arrays = [(runs_of(param, entries[each.key]), each.block) for each in self.arrays]
        return lambda run: self.decode(
            [read(blocks_of(run, block)) for read, block in arrays], [run.stop - run.start]
        ).float()

    def start(self, param: Tensor, first_value: float, sequence: int, on_host: bool) -> Any:
        if not first_value:  # bytes of 0 stand for 0 in every codec
            return 0
        return lambda run: torch.full((run.stop - run.start,), first_value, device="cpu")

    def converted(self, other: "StateCodec", entries: Entries, param: Tensor) -> Reader:
        return other.values(entries, param)

    def write(self, arrays: Sequence[Tensor], run: slice, values: Tensor) -> None:
        encoded = self.encode(values.float(), None)
        for array, spec, new in zip(arrays, self.arrays, encoded, strict=True):
            array[blocks_of(run, spec.block)] = new


def runs(numel: int) -> Iterator[slice]:
    return (slice(first, min(first + RUN, numel)) for first in range(0, numel, RUN))


def blocks_of(run: slice, block: int) -> slice:
    """The blocks that a run of elements touches."""
    return slice(run.start // block, -(-run.stop // block))


def runs_of(param: Tensor, value: Tensor) -> Reader:
    """Reads a tensor that belongs to `param`, or this rank's part of it."""
    tensor = _shards.part_for(param, value)
    return lambda run: _run_of(tensor, run.start, run.stop)


def _run_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Of a strided tensor, it copies only the rows that the run touches."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        return tensor.reshape(-1)[start:stop] if tensor.dim() != 1 else tensor[start:stop]
    length = tensor[0].numel()
    first, end = start // length, -(-stop // length)
    if length <= RUN:
        return tensor[first:end].reshape(-1)[start - first * length : stop - first * length]
    edges = [(row, start - row * length, stop - row * length) for row in range(first, end)]
    return torch.cat([_run_of(tensor[row], max(a, 0), min(b, length)) for row, a, b in edges])


def expect_like(owner: str, name: str, value: Any, param: Tensor, array: Array) -> None:
    """Raise unless `value` can be copied into that array of `param`. Any float serves a float."""
    any_float = array.dtype.is_floating_point
    if not isinstance(value, Tensor) or not (
        value.is_floating_point() if any_float else value.dtype == array.dtype
    ):
        expected = f"a tensor of {'floats' if any_float else dtype_text(array.dtype)}"
        refuse(owner, name, expected, getattr(value, "dtype", type(value).__name__))
    if value.shape != (shape := array.shape_beside(param.shape)):
        expected = f"shape {shape_text(shape)} (like its parameter)"
        refuse(owner, name, expected, shape_text(value.shape))
    if _shards.is_sharded(value) and not _shards.is_sharded(param):
        refuse(owner, name, "a plain tensor (like its parameter)", "a DTensor")
