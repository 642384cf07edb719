"""The work that a store is given."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .._operands import Operands


class Task(NamedTuple):
    """An update of several parameters, whose weights are on one device."""

    members: list[Operands]
    update: Callable[[list[Operands]], torch.Tensor | None]
    """Takes the next members, or pieces of them. Its result, if any, has a row for each."""
    needs_whole_members: bool = False
    runs_on_the_device: bool = False
    """Whether a store that offloads leaves the weights where they are."""
    only_reads_weights: bool = False

    def pieces(self, member: Operands, most: int) -> Iterator[Operands]:
        """A member's count advances with its last piece, so the others get copies of it."""
        end = member.position + member.weight.numel()
        for piece in [member] if self.needs_whole_members else member.pieces(most):
            is_last = piece.position + piece.weight.numel() == end
            yield piece if is_last else piece._replace(step=piece.step.clone())


Work = tuple[int, list[Operands]]
"""The number of a task, and some of its members or their pieces."""
