"""What the optimizer modules share. DeepSpeed passes a number as an int, a float or a tensor."""

from collections.abc import Sequence
from typing import Any, Generic, SupportsFloat, TypeVar

import torch

from .._checks import refuse
from .._torch.dispatcher import below_inplace_or_view

Number = SupportsFloat
Entry = TypeVar("Entry")


def whole(op: str, argument: str, value: Any) -> int:
    """A step count is a float tensor after loading a checkpoint of torch's or of ours."""
    if isinstance(value, int | torch.SymInt):
        return value  # type: ignore[return-value]
    if not float(value).is_integer():
        refuse(op, argument, "an integer", float(value))
    return int(value)


def as_tensors(*numbers: Number) -> list[torch.Tensor]:
    """For our own ops."""
    return [torch.tensor(float(number), dtype=torch.float64, device="cpu") for number in numbers]


def run(op: Any, written: Sequence[torch.Tensor], *arguments: Any) -> Any:
    """Call an op and bump versions here, which halves the cost of a call for each tensor."""
    if torch.compiler.is_compiling():
        return op(*arguments)
    with below_inplace_or_view():
        result = op(*arguments)
    torch.autograd.graph.increment_version(written)
    return result


def expect_lists(op: str, lists: Sequence[Sequence[torch.Tensor]], *names: str) -> None:
    if len(lists) != len(names):
        refuse(op, "tensor_lists", f"{len(names)} lists ({', '.join(names)})", len(lists))


class Registry(Generic[Entry]):
    """The objects that DeepSpeed refers to by a number."""

    def __init__(self, argument: str, creator: str) -> None:
        self.entries: dict[int, Entry] = {}
        self._argument, self._creator = argument, creator

    def get(self, op: str, number: int) -> Entry:
        if number not in self.entries:
            refuse(op, self._argument, f"one from {self._creator}, not yet destroyed", number)
        return self.entries[number]


adamw_modes: Registry[bool] = Registry("optimizer_id", "create_adam")
"""For each CPU Adam optimizer, whether its decay is decoupled: all that DeepSpeed says once."""
