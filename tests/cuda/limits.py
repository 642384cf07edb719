"""Conformance cases on both sides of every limit in csrc/ops/cuda, for the PTX and for a GPU."""

import dataclasses

import torch
from torch import bfloat16, float16, float32, float64

from tests.support.steps import FUSED
from torchops_ds._conformance import operand, optimizer_checks
from torchops_ds._conformance.cases import Case, Dtypes
from torchops_ds.optim import FusedSGD

THREADS, CHUNK = 256, 8192
MORE_THAN_AN_UPLOAD_CARRIES = 2500

WIDTHS = {
    "32 bits": Case(),
    "16 bits": Case(dtypes=[Dtypes(bfloat16, bfloat16, bfloat16)], stochastic_rounding=True),
    "mixed": Case(dtypes=[Dtypes(float16, float16, float32)], masters=True),
    "64 bits": Case(dtypes=[Dtypes(float64, float64, float64)]),
}
ALL_WIDTHS = [case.dtypes[0] for case in WIDTHS.values()]
LIST_OPS = [*FUSED, "grad_norm"]


def _around(*sizes):
    return [(size + change,) for size in sizes for change in (-1, 0, 1)]


def _offset_by(elements):
    return lambda shape: torch.empty(shape.numel() + elements, device="meta")[elements:].view(shape)


def _cases():
    for name, case in WIDTHS.items():
        edges = [(0,), *_around(8, 4 * THREADS, CHUNK), (0,), (0,), (2 * CHUNK + 5,), (0,)]
        yield f"chunk edges, {name}", dataclasses.replace(case, shapes=edges)
        for offset in (1, 2, 4):
            yield (
                f"offset {offset}, {name}",
                dataclasses.replace(case, shapes=[(CHUNK + 9,)], state_layout=_offset_by(offset)),
            )
        yield (
            f"odd gradients, {name}",
            dataclasses.replace(case, shapes=[(CHUNK + 9,)], grad_layout=_offset_by(3)),
        )
        yield (
            f"strided, {name}",
            dataclasses.replace(
                case,
                shapes=[(3, 53, 59)],
                grad_layout=operand.transposed,
                state_layout=operand.every_second_column,
            ),
        )
    for count in (6, 7, THREADS, THREADS + 1):  # a table of seven rows goes column by column
        shapes = [(index % 11,) for index in range(count)]
        yield f"{count} tensors", Case(shapes=shapes, dtypes=ALL_WIDTHS)
    matrices = [(2, 2 + index % 3) for index in range(40)]
    yield "many strided", Case(shapes=matrices, grad_layout=operand.transposed)
    yield "more chunks than threads", Case(shapes=[(3,), (THREADS * CHUNK + CHUNK // 2,)])


CASES = dict(_cases())


def check(op, name, device):
    case = CASES[name]
    if op == "grad_norm":
        case = dataclasses.replace(case, masters=False, stochastic_rounding=False)
        optimizer_checks._check_norm(op, case, device)
    else:
        optimizer_checks._check_step(op, case, device)


def check_several_uploads(device):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(1, 300, (MORE_THAN_AN_UPLOAD_CARRIES,), generator=generator).tolist()
    params = [torch.full((size,), float(i), device=device) for i, size in enumerate(sizes)]
    for param in params:
        param.grad = param * 2
    FusedSGD([{"params": [p], "lr": i % 5 / 4} for i, p in enumerate(params)], momentum=0.5).step()
    expected = [i * (1 - i % 5 / 2) for i, size in enumerate(sizes) for _ in range(size)]
    assert torch.cat(params).tolist() == expected
