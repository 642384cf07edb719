"""Muon on the matrices of GPT-2 small."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from torchops_ds._conformance import reference
from torchops_ds._rules.muon.exchange import cost, deal
from torchops_ds._rules.muon.iteration import Iteration
from torchops_ds._rules.muon.orthogonal import orthogonalize_
from torchops_ds._rules.muon.products import fast_dtype
from torchops_ds._rules.muon.stages import rounds
from torchops_ds.optim import FusedMuon

from .harness import Contender, Result, compare
from .workloads import GPT2_MATRICES, Shapes, parameters

_PEER = "torch.optim.Muon"
_MOST_WORK = 1.1


def _largest_error() -> float:
    params, errors = parameters(GPT2_MATRICES[:4]), []
    for param in params:
        param.detach().zero_()
    FusedMuon(params, lr=1, weight_decay=0).step()
    settings = reference.Hyperparameters(lr=1, weight_decay=0, momentum=0.95, nesterov=True)
    for param in params:
        assert param.grad is not None
        grad = reference.exact(param.grad)
        exact = reference.muon(grad * 0, grad, [grad * 0], 1, settings).param
        errors.append(float((param.detach() - exact).norm() / exact.norm()))
    return max(errors)


def _operations(*calls: Shapes) -> int:
    """Those of the products when each list of matrices is orthogonalized in one call."""
    with FlopCounterMode(display=False) as counter:
        for shapes in calls:
            matrices = [torch.empty(shape, device="meta") for shape in shapes]
            orthogonalize_(matrices, [Iteration()] * len(shapes))
    return counter.get_total_flops()


def _in_rounds(shapes: Shapes, ranks: int) -> int:
    """The operations that a step waits for: in each round, those of the rank that has most."""
    costs, total = [cost(shape, Iteration()) for shape in shapes], 0
    for members in rounds([*map(math.prod, shapes)], costs, ranks):
        hands = deal([costs[index] for index in members], ranks)
        total += max(_operations([shapes[members[index]] for index in hand]) for hand in hands)
    return total


def _needed(rows: int, columns: int) -> int:
    """By the formula, for five steps in float16. See Note [Steps on the Gram matrix]."""
    short, long = sorted((rows, columns))
    if 2 * long > 3 * short:
        return 2 * short**2 * (4 * long + 14 * short)
    return 5 * 2 * short**2 * (2 * long + short)


def _work_on_a_gpu() -> Iterator[str]:
    needed = sum(_needed(*shape) for shape in GPT2_MATRICES)
    counts = {
        "a plain step": _in_rounds(GPT2_MATRICES, 1),
        "inside backward, one by one": _operations(*([shape] for shape in GPT2_MATRICES)),
        "the busiest of 8 ranks, against an eighth": 8 * _in_rounds(GPT2_MATRICES, 8),
    }
    for name, count in counts.items():
        verdict = "met" if count <= _MOST_WORK * needed else "MISSED"
        yield f"{name}: {count / needed:.2f} times the needed; target {_MOST_WORK} {verdict}"


def _variants(shapes: Shapes) -> FusedMuon:
    options: dict[str, Any] = {"normuon_beta": 0.95, "cautious_decay": True}
    return FusedMuon(parameters(shapes), ns_coefficients="polar_express", **options)


def run(options: argparse.Namespace) -> Iterator[Result]:
    in_16_bits = fast_dtype(torch.device("cpu")) == torch.bfloat16
    # Without bfloat16 instructions torch needs a minute for each of the 12 equal layers.
    shapes = GPT2_MATRICES if in_16_bits else GPT2_MATRICES[:4]
    if options.only in (title := f"Muon, fp32, {len(shapes)} of GPT-2's matrices"):
        steps: dict[str, Contender] = {"FusedMuon": FusedMuon(parameters(shapes)).step}
        steps[_PEER] = torch.optim.Muon(parameters(shapes)).step
        steps["FusedMuon"]()
        count, target = (options.rounds, 1.8) if in_16_bits else (min(options.rounds, 3), 10.0)
        result = compare(title, steps, count, {_PEER: target}, warmup=int(in_16_bits))
        error = _largest_error()
        result.notes.append(f"Error against float64: {error:.2g}; the target is at most 0.02.")
        yield result
    if options.only in (title := f"Muon with its three variants, {len(shapes)} matrices"):
        steps = {"variants": _variants(shapes).step, "plain": FusedMuon(parameters(shapes)).step}
        yield compare(title, steps, options.rounds, {"plain": 1 / 1.15}, warmup=1)
    if options.only in (title := "Muon's operations on a GPU, counted on meta tensors"):
        yield Result(title, {}, notes=[*_work_on_a_gpu()])
