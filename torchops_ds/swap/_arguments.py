"""Checks of plain Python arguments, and the engine's settings."""

import dataclasses
import operator
import os
from typing import Any

from .. import _C
from .._checks import refuse
from ._checks import LARGEST_FILE

PathArgument = str | bytes | os.PathLike[Any]


def whole_number(op: str, name: str, value: Any, low: int, high: int = LARGEST_FILE) -> int:
    """`value` as an int. JSON gives 1e6 as a float, so whole floats count."""
    try:
        whole = isinstance(value, float) and value.is_integer()
        number = int(value) if whole else operator.index(value)
        if low <= number <= high:
            return number
    except TypeError:
        pass
    refuse(op, name, f"an integer from {low} to {high}", repr(value))


def flag(op: str, name: str, value: Any) -> bool:
    if value not in (False, True):
        refuse(op, name, "True or False", repr(value))
    return bool(value)


def encoded_path(op: str, name: str, path: Any) -> bytes:
    if isinstance(path, str | bytes | os.PathLike) and b"\0" not in (encoded := os.fsencode(path)):
        return encoded
    refuse(op, name, "a path without NUL characters", repr(path))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields are the keys of DeepSpeed's "aio" block. See csrc/ops/io/settings.h."""

    block_size: int = 4 << 20
    queue_depth: int = 32
    single_submit: bool = True
    overlap_events: bool = True
    intra_op_parallelism: int = 2

    def checked(self, op: str) -> "Settings":
        return Settings(
            whole_number(op, "block_size", self.block_size, 1, 1 << 30),
            whole_number(op, "queue_depth", self.queue_depth, 1, 4096),
            flag(op, "single_submit", self.single_submit),
            flag(op, "overlap_events", self.overlap_events),
            whole_number(op, "intra_op_parallelism", self.intra_op_parallelism, 1, 256),
        )

    def native(self) -> _C.IoSettings:
        return _C.IoSettings(*dataclasses.astuple(self))
