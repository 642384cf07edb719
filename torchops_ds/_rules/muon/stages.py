"""Muon's stages. The first and the last take each element alone, so any store can run them."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from ..._declarations import KERNELS, Input
from ..batch import Batch
from ..kernels import Step, rule_of_kernel
from ..rule import Kind, Stage
from .exchange import cost, orthogonalize_shards_
from .iteration import Iteration
from .orthogonal import orthogonalize_

FIRST_PASS, LAST_PASS = KERNELS["muon_direction"], KERNELS["plain_sgd"]

_ELEMENTS_OF_A_RANK = 1 << 24


def _advance_momentum(step: Step, batches: list[Batch]) -> None:
    """The kernel writes each direction to a workspace, which it gets in place of the weight."""
    passes = []
    for batch in batches:
        # Zeros, as a skipped step writes nothing.
        dtypes = (torch.promote_types(param.dtype, torch.float32) for param in batch.params)
        workspaces = [
            torch.zeros_like(p, dtype=d) for p, d in zip(batch.params, dtypes, strict=True)
        ]
        # Copies, as it is the last stage that advances the counts.
        steps = list(torch.stack([count.reshape(()) for count in batch.steps]).unbind())
        passes.append(batch.changed(params=workspaces, steps=steps, low_bits=None))
        batch.passed = workspaces
    step.run_op(FIRST_PASS.op, passes)


def _orthogonalize(step: Step, batches: list[Batch]) -> None:
    directions = [direction for batch in batches for direction in batch.passed]
    iterations = []
    for batch in batches:
        iterations += [Iteration.read(MUON.name, batch.inputs)] * len(batch.params)
    if batches[0].place.sharding is None:
        orthogonalize_(directions, iterations)
    else:
        orthogonalize_shards_(
            [p for batch in batches for p in batch.whole_params], directions, iterations
        )


def _move_weights(step: Step, batches: list[Batch]) -> None:
    """Plain SGD takes the update for its gradient. It must skip if the first stage has."""
    controls = {"found_inf": step.controls.get("found_inf")}
    if (norm := step.controls.get("grad_norm")) is not None:
        controls.update(grad_norm=norm * 0, max_grad_norm=1.0)
    passes = []
    for batch in batches:
        updates, batch.passed = batch.passed, None
        inputs = {**batch.inputs, "maximize": False}
        passes.append(batch.changed(grads=updates, inputs=inputs, codecs={}, arrays={}))
    Step(step.store, controls).run_op(LAST_PASS.op, passes)


def rounds(shapes: Sequence[torch.Size], ranks: int) -> Iterator[list[int]]:
    """The indices of each round. Equal shapes go together, and each rank gets at least one."""
    members: list[int] = []
    size = 0
    for index in sorted(range(len(shapes)), key=lambda i: -cost(shapes[i])):
        numel = shapes[index].numel()
        if len(members) >= ranks and size + numel > ranks * _ELEMENTS_OF_A_RANK:
            yield sorted(members)
            members, size = [], 0
        members.append(index)
        size += numel
    if members:
        yield sorted(members)


def _in_rounds(batches: list[Batch]) -> Iterator[list[Batch]]:
    sharding = batches[0].place.sharding
    members = [(batch, i) for batch in batches for i in range(len(batch.whole_params))]
    shapes = [batch.whole_params[i].shape for batch, i in members]
    for chosen in rounds(shapes, 1 if sharding is None else sharding.ranks()):
        shares = itertools.groupby((members[index] for index in chosen), lambda each: each[0])
        yield [batch.take([i for _, i in share]) for batch, share in shares]


MUON = rule_of_kernel(FIRST_PASS.name)._replace(
    name="muon",
    op="fused_muon_",
    inputs=(*FIRST_PASS.inputs, *map(Input.verbatim, Iteration._fields)),
    stages=(
        Stage(Kind.ELEMENTWISE, _advance_momentum),
        Stage(Kind.MATRIX, _orthogonalize),
        Stage(Kind.ELEMENTWISE, _move_weights),
    ),
    rounds=_in_rounds,
    shards_are_traceable=False,
)
