"""The checks of the swap ops, on small files in a temporary folder."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _library
from .._checks import FLOAT_DTYPES, dtype_text
from ..swap import Queue
from ..swap._ops import STAGE_BYTES
from . import operand
from .check import Check, Mismatch, expect_equal, expect_error
from .operand import Layout, Operand

OPS = ["swap_out", "swap_in", "swap_out_async", "swap_prefetch", "swap_wait"]
_READS = ("swap_in", "swap_prefetch")

# What a file holds before and after the tensor.
_NEIGHBOUR = b"\xa5"


class Transfer(NamedTuple):
    shape: tuple[int, ...] = (9, 37)
    dtype: torch.dtype = torch.float32
    layout: Layout = operand.contiguous
    offset: int = 0
    budget_bytes: int = 4 * STAGE_BYTES


def _transfers(dtypes: set[torch.dtype]) -> dict[str, dict[str, Transfer]]:
    stored = [*filter(dtypes.__contains__, FLOAT_DTYPES), torch.int64, torch.uint8, torch.bool]
    layouts = (operand.unaligned, operand.transposed, operand.every_second_column)
    sizes = (0, 1, 511, 513, 4097, STAGE_BYTES + 100)
    return {
        "dtypes": {dtype_text(dtype): Transfer(dtype=dtype) for dtype in stored},
        "options": {"an odd offset": Transfer(offset=4099), "no budget": Transfer(budget_bytes=0)},
        "sizes": {f"{size} bytes": Transfer((size,), torch.uint8) for size in sizes},
        "layouts": {layout.__name__: Transfer(layout=layout) for layout in layouts},
    }


@contextlib.contextmanager
def _token_and_file(transfer: Transfer) -> Iterator[tuple[Tensor, Path]]:
    with tempfile.TemporaryDirectory() as folder, Queue(transfer.budget_bytes) as queue:
        yield queue.token, Path(folder, "tensor.bin")


def _values(transfer: Transfer) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.empty(transfer.shape, dtype=transfer.dtype)
    return values.random_(0, 2 if transfer.dtype == torch.bool else 256, generator=generator)


def _file_holding(values: Tensor, offset: int) -> bytes:
    raw = bytearray(values.nbytes)
    if raw:
        torch.frombuffer(raw, dtype=values.dtype).copy_(values.flatten())
    return _NEIGHBOUR * offset + bytes(raw) + _NEIGHBOUR


def _write(op: str, token: Tensor, tensor: Tensor, path: Path, offset: int) -> None:
    ops = torch.ops.deepspeed
    (ops.swap_out if op == "swap_out" else ops.swap_out_async)(token, tensor, str(path), offset)


def _read(op: str, token: Tensor, out: Tensor, path: Path, offset: int) -> None:
    if op == "swap_prefetch":
        torch.ops.deepspeed.swap_prefetch(token, str(path), out.nbytes, offset)
    torch.ops.deepspeed.swap_in(token, out, str(path), offset)


def _check_write(op: str, transfer: Transfer, device: torch.device) -> None:
    values = _values(transfer)
    source = Operand("tensor", values, device, transfer.layout)
    expected = _file_holding(values, transfer.offset)
    with _token_and_file(transfer) as (token, path):
        path.write_bytes(_NEIGHBOUR * len(expected))
        _write(op, token, source.tensor, path, transfer.offset)
        source.expect_unchanged()
        source.tensor.zero_()  # the caller has its memory back
        if op != "swap_out":
            torch.ops.deepspeed.swap_wait(token)
        if path.read_bytes() != expected:
            raise Mismatch("file: expected the tensor's bytes in row-major order, got others")


def _check_read(op: str, transfer: Transfer, device: torch.device) -> None:
    values = _values(transfer)
    out = Operand("out", torch.zeros_like(values), device, transfer.layout)
    with _token_and_file(transfer) as (token, path):
        path.write_bytes(_file_holding(values, transfer.offset))
        _read(op, token, out.tensor, path, transfer.offset)
        actual = out.after()
    if not torch.equal(actual, values):
        expect_equal("out", actual, values)


def _check_failure(op: str, transfer: Transfer, device: torch.device) -> None:
    tensor = Operand("tensor", _values(transfer), device)
    with _token_and_file(transfer) as (token, path):

        def fail() -> None:
            (_read if op in _READS else _write)(op, token, tensor.tensor, path / "missing", 0)
            torch.ops.deepspeed.swap_wait(token)

        expect_error(fail, OSError)
    tensor.expect_unchanged()


def _opcheck(op: str, transfer: Transfer, device: torch.device) -> None:
    values = _values(transfer)
    with _token_and_file(transfer) as (token, path):
        path.write_bytes(_file_holding(values, 0))
        others: dict[str, Any] = {"swap_prefetch": (str(path), values.nbytes), "swap_wait": ()}
        arguments = others.get(op, (values.to(device), str(path)))
        torch.library.opcheck(_library.overload(op), (token, *arguments))


def checks(op: str, device: torch.device, dtypes: set[torch.dtype]) -> Iterator[Check]:
    def make(topic: str, name: str, check: Callable[..., None], transfer: Transfer) -> Check:
        return Check(op, topic, name, partial(check, op, transfer, device))

    for topic, transfers in _transfers(dtypes).items():
        for name, transfer in transfers.items():
            yield make(topic, name, _check_read if op in _READS else _check_write, transfer)
    yield make("errors", "a missing folder", _check_failure, Transfer())
    yield make("opcheck", "torch.library.opcheck", _opcheck, Transfer())
