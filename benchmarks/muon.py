"""Muon on the matrices of GPT-2 small."""

import argparse
from collections.abc import Iterator

import torch

from torchops_ds._conformance import reference
from torchops_ds._rules.muon.products import fast_dtype
from torchops_ds.optim import FusedMuon

from .harness import Result, compare
from .workloads import GPT2_MATRICES, parameters

_PEER = "torch.optim.Muon"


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


def run(options: argparse.Namespace) -> Iterator[Result]:
    in_16_bits = fast_dtype(torch.device("cpu")) == torch.bfloat16
    # Without bfloat16 instructions torch needs a minute for each of the 12 equal layers.
    shapes = GPT2_MATRICES if in_16_bits else GPT2_MATRICES[:4]
    title = f"Muon, fp32, {len(shapes)} of GPT-2's matrices"
    if options.only not in title:
        return
    steps = {"FusedMuon": FusedMuon(parameters(shapes)).step}
    steps["FusedMuon"]()
    contenders = {**steps, _PEER: torch.optim.Muon(parameters(shapes)).step}
    rounds, target = (options.rounds, 1.4) if in_16_bits else (min(options.rounds, 3), 10.0)
    result = compare(title, contenders, rounds, {_PEER: target}, warmup=int(in_16_bits))
    result.notes.append(
        f"Error against float64: {_largest_error():.2g}; the target is at most 0.02."
    )
    yield result
