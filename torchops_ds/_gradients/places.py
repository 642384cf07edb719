"""Finds an optimizer's parameters by their places in its groups, and so holds none of them."""

from collections.abc import Callable, Iterator, Sequence

import torch

from .._values import Group

Place = tuple[int, int]
"""The number of a group, and an index in it."""


class Places:
    def __init__(self, groups: Callable[[], Sequence[Group]]) -> None:
        """`groups` gives none once the optimizer is gone."""
        self._groups = groups

    def at(self, place: Place) -> torch.Tensor | None:
        try:
            return self._groups()[place[0]]["params"][place[1]]
        except LookupError:
            return None

    def all(self) -> Iterator[tuple[Place, torch.Tensor]]:
        for number, group in enumerate(self._groups()):
            for index, param in enumerate(group["params"]):
                yield (number, index), param

    def has(self, param: torch.Tensor, last_place: Place) -> bool:
        return self.at(last_place) is param or any(each is param for _, each in self.all())
