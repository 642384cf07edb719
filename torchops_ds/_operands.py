"""The one description of a parameter's operands, which every route, store and kernel uses.

Dynamo traces this code, and eager mode runs it over thousands of tensors in every step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _shards
from ._checks import dtype_text, refuse, shape_text
from ._codecs import Codec, LowBits, StateCodec
from ._codecs.base import Entries, blocks_of
from ._tensors import memory_order, row_major_blocks


class Format:
    """How a parameter is stored: a codec for each state of its rule, and one for its low bits.

    Args:
        stochastic: the 16-bit dtypes that its weight and states are rounded to at random.
        outdated_keys: those that its states would have in other codecs.
    """

    def __init__(
        self,
        states: Sequence[StateCodec],
        low_bits: LowBits | None = None,
        stochastic: Sequence[torch.dtype] = (),
        outdated_keys: Sequence[str] = (),
    ) -> None:
        self.states, self.low_bits = states, low_bits
        self.stochastic, self.outdated_keys = stochastic, outdated_keys
        self.codecs: list[Codec] = [*states] if low_bits is None else [*states, low_bits]
        self.arrays = [array for codec in self.codecs for array in codec.arrays]
        self.keys = [array.key for array in self.arrays]
        self.dtypes = [array.dtype for array in self.arrays]
        self.list_names = [
            "scales" if number else codec.list_name
            for codec in self.codecs
            for number in range(len(codec.arrays))
        ]
        """For each array, the argument of a rule's own op that takes it."""
        self.block = max([1, *[codec.block for codec in self.codecs]])
        """A piece must start at a multiple of it."""
        self.has_statistics = any([codec.is_statistic for codec in states])
        self.is_row_major = self.block > 1 or self.has_statistics
        """If not, elements count in the weight's memory order."""
        self.is_native = all([bool(codec.name) for codec in self.codecs])
        is_plain = all([codec.name in ("floats", "master") for codec in self.codecs])
        self.fits_own_op = is_plain and torch.float16 not in stochastic
        """Whether an op such as `fused_adam_` can take it, and not only `fused_step_`."""
        self.draws = len(stochastic) > 0 or any([codec.draws for codec in self.codecs])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and (self.arrays, self.stochastic) == (
            other.arrays,
            other.stochastic,
        )

    def is_outdated(self, entries: Entries) -> bool:
        """Whether a parameter's state has something that must be converted to this format."""
        if any([key in entries for key in self.outdated_keys]):
            return True
        return any([codec.needs_conversion(entries) for codec in self.codecs])

    def find(self, entries: Entries) -> list[Tensor] | None:
        """Its arrays in a parameter's state. None if any is missing or outdated."""
        found = [entries.get(key) for key in self.keys]
        dtypes = [None if array is None else array.dtype for array in found]
        # The usual step need not look at every key.
        is_usual = dtypes == self.dtypes and len(entries) == len(found) + 1
        if entries.get("step") is None or not (
            is_usual or (None not in dtypes and not self.is_outdated(entries))
        ):
            return None
        return found  # type: ignore[return-value]


class Operands(NamedTuple):
    """A parameter's tensors on this rank, or a piece of them."""

    format: Format
    weight: Tensor
    grad: Tensor
    """For a check ahead of backward, the weight stands in for it."""
    step: Tensor
    """How many steps it has taken."""
    state: Sequence[Tensor]
    """The arrays of its format."""
    param: Tensor
    """The parameter itself, which may be a DTensor."""
    number: int = 0
    """Its place among the parameters of all groups."""
    rounding_key: int = 0
    position: int = 0
    """Where this piece starts, in the order in which elements draw their random bits."""

    def stored(self) -> list[tuple[Codec, Sequence[Tensor]]]:
        """Each codec of its format, with its arrays."""
        found, first = [], 0
        for codec in self.format.codecs:
            found.append((codec, self.state[first : first + len(codec.arrays)]))
            first += len(codec.arrays)
        return found

    def like_weight(self) -> list[Tensor]:
        """The tensors that have the weight's shape."""
        pairs = zip(self.format.arrays, self.state, strict=True)
        return [self.weight, self.grad, *[x for array, x in pairs if array.is_like_param()]]

    def cut(self, view: Callable[[Tensor], Tensor], start: int = 0) -> "Operands":
        """The piece that `view` makes of each of those, and which starts at that element."""
        weight = view(self.weight)
        run = slice(start, start + weight.numel())
        state = []
        for array, tensor in zip(self.format.arrays, self.state, strict=True):
            if array.block > 1:
                tensor = tensor.view(-1)[blocks_of(run, array.block)]
            state.append(view(tensor) if array.is_like_param() else tensor)
        position = self.position + start
        return self._replace(weight=weight, grad=view(self.grad), state=state, position=position)

    def in_element_order(self) -> "Operands":
        """With its dimensions so arranged that row-major order is that of its random bits.

        See Note [Element order] in csrc/ops/common/slots.h.
        """
        if self.format.is_row_major or self.weight.is_contiguous():
            return self
        order = memory_order(self.weight)
        return self.cut(lambda tensor: tensor.permute(order))

    def pieces(self, most: int) -> Iterator["Operands"]:
        """In that order, each of about `most` elements or fewer."""
        whole = self.in_element_order()
        if whole.weight.numel() <= most:
            yield whole
            return
        if all([tensor.is_contiguous() for tensor in whole.like_weight()]):
            whole = whole.cut(lambda tensor: tensor.view(-1))
        start = 0
        for index in row_major_blocks(whole.weight.shape, most, self.format.block):
            yield (piece := whole.cut(lambda tensor, index=index: tensor[index], start))  # type: ignore[misc]
            start += piece.weight.numel()

    def expect_fit(self, owner: str) -> None:
        """Check the arrays that no op will see."""
        for array, tensor in zip(self.format.arrays, self.state, strict=True):
            shape = array.shape_beside(self.param.shape if array.shape else self.weight.shape)
            name = f"the state {array.key!r}"
            if tensor.shape != shape:
                refuse(owner, name, f"shape {shape_text(shape)}", shape_text(tensor.shape))
            if tensor.dtype != array.dtype:
                refuse(owner, name, dtype_text(array.dtype), dtype_text(tensor.dtype))


def with_states(members: Sequence[Operands], keeps: Callable[[Codec], bool]) -> list[Operands]:
    """With only some of their states and low bits."""
    found: list[Operands] = []
    old = None
    for member in members:
        if member.format is not old:
            old = member.format
            low_bits = old.low_bits if old.low_bits is not None and keeps(old.low_bits) else None
            format = Format([each for each in old.states if keeps(each)], low_bits, old.stochastic)
            kept = [i for i, key in enumerate(old.keys) if key in format.keys]
        found.append(member._replace(format=format, state=[member.state[i] for i in kept]))
    return found


def local_arrays(format: Format, arrays: list[Tensor]) -> list[Tensor]:
    """Those of a DTensor, as Operands has them."""
    pairs = zip(format.arrays, arrays, strict=True)
    return [_shards.to_local(x) if array.is_like_param() else x for array, x in pairs]


def as_lists(members: Sequence[Operands]) -> dict[str, list[Tensor]]:
    """Their arrays as the arguments of a rule's own op."""
    lists: dict[str, list[Tensor]] = {}
    for member in members:
        for name, array in zip(member.format.list_names, member.state, strict=True):
            lists.setdefault(name, []).append(array)
    return lists


def from_lists(
    tensors: Callable[[str], Sequence[Tensor]], format_of: Callable[[Tensor], Format]
) -> Iterator[Operands]:
    """The reverse. `tensors` gives each list, or `fused_step_`'s one "state"."""
    lists: dict[str, Iterator[Tensor]] = {}
    steps, is_one_list = tensors("steps"), bool(tensors("state"))
    for number, (weight, grad) in enumerate(zip(tensors("params"), tensors("grads"), strict=True)):
        format = format_of(weight)
        names = ["state" if is_one_list else name for name in format.list_names]
        state = [next(lists.setdefault(name, iter(tensors(name)))) for name in names]
        step = steps[number] if steps else weight  # DeepSpeed's ops have no counts
        yield Operands(format, weight, grad, step, state, weight, number)
