"""An offloaded step and an offloading backward, each against its two halves and any peers."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from torchops_ds.optim import FusedAdam

from . import peers
from .harness import Contender, Result, compare, timed
from .workloads import Shapes, parameters

TITLE = "Offloaded Adam, fp32, GPT-2"
BACKWARD_TITLE = "Backward with offloaded gradients, bf16, GPT-2"
_HALVES, _SLOWER = ("its copies", "its update on the CPU"), "the slower of those two"


def _on_host(params: peers.Params) -> list[Any]:
    pin = not params[0].is_cpu
    copies = [torch.empty(param.shape, pin_memory=pin).copy_(param.detach()) for param in params]
    for copy in copies:
        copy.grad = torch.zeros(copy.shape, pin_memory=pin)
    return copies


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
    copies = _on_host(params)
    update = peers.deepspeed_cpu_adam(copies)

    @torch.no_grad()
    def run() -> None:
        for param, copy in zip(params, copies, strict=True):
            copy.grad.copy_(param.grad, non_blocking=True)
        torch.get_device_module(params[0].device).synchronize()
        update()
        for param, copy in zip(params, copies, strict=True):
            param.copy_(copy, non_blocking=True)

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


def _backward(params: peers.Params, tokens: int, **options: Any) -> Contender:
    """Each matrix is a linear layer of its own. A sample ends when every gradient can be read."""
    optimizer = FusedAdam(params, **options)
    inputs = {p.shape[-1]: p.new_ones(tokens, p.shape[-1]) for p in params}
    synchronize = torch.get_device_module(params[0].device).synchronize

    def backward(loss: torch.Tensor) -> None:
        loss.backward()
        grad: Any = params[0].grad
        grad.view(-1)[0].item()  # reading one waits for all
        synchronize()

    def run() -> float:
        optimizer.zero_grad()
        outputs = [inputs[p.shape[-1]] @ p.t() for p in params]
        loss = torch.stack([output.sum() for output in outputs]).sum()
        synchronize()
        return timed(lambda: backward(loss))

    return run


def _gradient_copies(params: peers.Params) -> Contender:
    pin = not params[0].is_cpu
    targets = [torch.empty(param.shape, dtype=param.dtype, pin_memory=pin) for param in params]
    pairs = list(zip(targets, params, strict=True))
    return lambda: [target.copy_(param.data, non_blocking=True) for target, param in pairs]


def measure_backward(shapes: Shapes, device: str, rounds: int) -> Result:
    def params() -> peers.Params:
        return parameters(shapes, torch.bfloat16, device)

    tokens, halves = 8 if device == "cpu" else 16384, ("backward alone", "the copies alone")
    contenders = {
        "offload_gradients": _backward(params(), tokens, cpu_offload=True, offload_gradients=True),
        halves[0]: _backward(params(), tokens),
        halves[1]: _gradient_copies(params()),
    }
    settle = torch.get_device_module(device).synchronize
    result = compare(BACKWARD_TITLE, contenders, rounds, {_SLOWER: 1 / 1.15}, settle)
    result.samples[_SLOWER] = max((result.samples[name] for name in halves), key=sum)
    return result
