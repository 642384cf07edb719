"""Muon's stages. The first and the last take each element alone, so any store can run them.

With offloading they still run on the device, as their state is smaller than their workspace.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._declarations import KERNELS, Input
from ..batch import Batch
from ..kernels import Step, rule_of_kernel
from ..rule import Kind, Rule, Stage
from .exchange import cost, orthogonalize_shards_
from .iteration import Iteration, flat_coefficients
from .neurons import VARIANCES, normalize_neurons
from .orthogonal import orthogonalize_

FIRST_PASS = KERNELS["muon_direction"]
_LAST_PASSES = {False: KERNELS["plain_sgd"], True: KERNELS["cautious_sgd"]}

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
        codecs = {name: batch.codecs[name] for name in FIRST_PASS.states}
        passes.append(batch.changed(params=workspaces, steps=steps, low_bits=None, codecs=codecs))
        batch.passed = workspaces
    step.run_op(FIRST_PASS.op, passes, on_the_device=True)


def _iterations(batches: list[Batch]) -> list[Iteration]:
    """One for each parameter."""
    of_batches = ((Iteration.read(MUON.name, each.inputs), each.params) for each in batches)
    return [iteration for iteration, params in of_batches for _ in params]


def _orthogonalize(step: Step, batches: list[Batch]) -> None:
    directions = [direction for batch in batches for direction in batch.passed]
    iterations = _iterations(batches)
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
    passes: dict[str, list[Batch]] = {}
    for batch in batches:
        updates, batch.passed = batch.passed, None
        inputs = {**batch.inputs, "maximize": False}
        passes.setdefault(_LAST_PASSES[inputs["cautious_decay"]].op, []).append(
            batch.changed(grads=updates, inputs=inputs, codecs={}, arrays={})
        )
    for op, alike in passes.items():
        Step(step.store, controls).run_op(op, alike, on_the_device=True)


def rounds(numels: Sequence[int], costs: Sequence[int], ranks: int) -> Iterator[list[int]]:
    """The indices of each round. Equal tensors go together, and each rank gets at least one."""
    members: list[int] = []
    size = 0
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        if len(members) >= ranks and size + numels[index] > ranks * _ELEMENTS_OF_A_RANK:
            yield sorted(members)
            members, size = [], 0
        members.append(index)
        size += numels[index]
    if members:
        yield sorted(members)


def _in_rounds(batches: list[Batch]) -> Iterator[list[Batch]]:
    sharding = batches[0].place.sharding
    members = [(batch, i) for batch in batches for i in range(len(batch.whole_params))]
    params = [param for batch in batches for param in batch.whole_params]
    costs = [*map(cost, (param.shape for param in params), _iterations(batches))]
    ranks = 1 if sharding is None else sharding.ranks()
    for chosen in rounds([param.numel() for param in params], costs, ranks):
        shares = itertools.groupby((members[index] for index in chosen), lambda each: each[0])
        yield [batch.take([i for _, i in share]) for batch, share in shares]


class _Coefficients(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return flat_coefficients(group["ns_coefficients"], group["ns_steps"])


class _OffUnlessSet(Input):
    def read(self, group: Mapping[str, Any]) -> Any:
        return group.get(self.key, False)


MUON = rule_of_kernel(FIRST_PASS.name)._replace(
    name="muon",
    op="fused_muon_",
    inputs=(
        *FIRST_PASS.inputs,
        _Coefficients(*Input.verbatim("ns_coefficients")),
        *map(Input.verbatim, (*Iteration._fields[1:], "normuon_beta")),
        _OffUnlessSet(*Input.verbatim("cautious_decay")._replace(kind="flag")),
    ),
    stages=(
        Stage(Kind.ELEMENTWISE, _advance_momentum),
        Stage(Kind.MATRIX, _orthogonalize),
        Stage(Kind.ELEMENTWISE, _move_weights),
    ),
    rounds=_in_rounds,
    shards_are_traceable=False,
)
NORMUON = {
    matrices: MUON._replace(
        name=f"normuon, {matrices}",
        buffers=(*MUON.buffers, variance),
        stages=(*MUON.stages[:2], Stage(Kind.MATRIX, normalize_neurons), MUON.stages[2]),
    )
    for matrices, variance in VARIANCES.items()
}


def rule_of(options: Mapping[str, Any]) -> Rule:
    """Muon's, for a group or for the arguments of the op."""
    is_plain = options.get("normuon_beta") is None
    return MUON if is_plain else NORMUON[options.get("matrices") or "flattened"]
