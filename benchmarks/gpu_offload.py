"""An offloaded step, against its own two halves and against the peers that are installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from torchops_ds.optim import FusedAdam

from . import peers
from .harness import Contender, Result, compare, timed
from .workloads import Shapes, parameters

TITLE = "Offloaded Adam, fp32, GPT-2"
_HALVES, _SLOWER = ("its copies", "its update on the CPU"), "the slower of those two"


def _on_host(params: peers.Params) -> list[Any]:
    pin = not params[0].is_cpu
    twins = [torch.empty(param.shape, pin_memory=pin).copy_(param.detach()) for param in params]
    for twin in twins:
        twin.grad = torch.zeros(twin.shape, pin_memory=pin)
    return twins


def _copies(params: peers.Params) -> Contender:
    """Weights and gradients down, and at the same time weights up."""
    module, sources, targets = (
        torch.get_device_module(params[0].device),
        *map(_on_host, [params] * 2),
    )
    down, up = module.Stream(), module.Stream()

    @torch.no_grad()
    def run() -> None:
        for param, source, target in zip(params, sources, targets, strict=True):
            with module.stream(down):
                target.copy_(param, non_blocking=True)
                target.grad.copy_(param.grad, non_blocking=True)
            with module.stream(up):
                param.copy_(source, non_blocking=True)

    return run


def _torchao(params: peers.Params) -> Contender:
    """Its gradients leave during backward, so a sample has only its update and the way up."""
    from torchao.optim import CPUOffloadOptimizer

    options = {"lr": peers.LR, "weight_decay": peers.WEIGHT_DECAY, "fused": True}
    optimizer = CPUOffloadOptimizer(params, torch.optim.AdamW, **options)

    def step() -> None:
        optimizer.step()
        torch.accelerator.synchronize()

    def run() -> float:
        torch.stack([param.sum() for param in params]).sum().backward()
        torch.accelerator.synchronize()
        return timed(step)

    return run


def _deepspeed(params: peers.Params) -> Contender:
    """ZeRO-Offload's sequence without its engine: gradients down, its CPU Adam, weights up."""
    twins = _on_host(params)
    update = peers.deepspeed_cpu_adam(twins)

    @torch.no_grad()
    def run() -> None:
        for param, twin in zip(params, twins, strict=True):
            twin.grad.copy_(param.grad, non_blocking=True)
        torch.get_device_module(params[0].device).synchronize()
        update()
        for param, twin in zip(params, twins, strict=True):
            param.copy_(twin, non_blocking=True)

    return run


def measure(shapes: Shapes, device: str, rounds: int) -> Result:
    def ours(where: str, **options: Any) -> Contender:
        params = parameters(shapes, device=where)
        return FusedAdam(params, peers.LR, weight_decay=peers.WEIGHT_DECAY, **options).step

    contenders = {"FusedAdam, cpu_offload": ours(device, cpu_offload=True)}
    contenders[_HALVES[0]] = _copies(parameters(shapes, device=device))
    contenders[_HALVES[1]] = ours("cpu")
    targets = {_SLOWER: 1 / 1.2}
    makers: dict[str, Callable[[peers.Params], Contender]] = {
        "torchao": _torchao,
        "deepspeed": _deepspeed,
    }
    for package, make in makers.items():
        if device != "cpu" and importlib.util.find_spec(package):
            contenders[package], targets[package] = make(parameters(shapes, device=device)), 1.0
    result = compare(
        TITLE, contenders, rounds, targets, torch.get_device_module(device).synchronize
    )
    result.samples[_SLOWER] = max((result.samples[name] for name in _HALVES), key=sum)
    return result
