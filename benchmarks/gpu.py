"""Whole steps on a GPU. With TORCHOPS_DS_TEST_DEVICE=cpu, a rehearsal on a few small tensors."""

import argparse
import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from torchops_ds.optim import (
    FusedAdafactor,
    FusedAdagrad,
    FusedAdam,
    FusedAdamWScheduleFree,
    FusedEMA,
    FusedLamb,
    FusedLion,
    FusedMuon,
    FusedProdigy,
    FusedSGD,
)

from . import gpu_offload, gpu_weights, peers
from .harness import Contender, Result, compare
from .launches import portable_kernels
from .peers import MAX_GRAD_NORM, SEVEN_BYTES
from .workloads import (
    AUDIO,
    EXPERTS,
    GPT2,
    GPT2_MATRICES,
    LLAMA_1B,
    LORA_448,
    SMALL,
    UNET,
    Shapes,
    parameters,
)

DEVICE = os.environ.get("TORCHOPS_DS_TEST_DEVICE", "cuda")

# As in training, the host prepares one step while the device runs the one before.
STEPS_IN_A_SAMPLE = 20

Maker = Callable[[peers.Params], Contender]


def _ours(optimizer: Callable[..., torch.optim.Optimizer], **options: Any) -> Maker:
    return lambda params: (
        optimizer(params, peers.LR, weight_decay=peers.WEIGHT_DECAY, **options).step
    )


def _copy(params: peers.Params, moved: int = 7) -> Contender:
    """Adam reads four values and writes three, so a copy of half as many moves the same bytes."""
    elements = sum(param.numel() for param in params) * moved // 2
    source = params[0].detach().new_empty(elements).uniform_()
    return partial(torch.empty_like(source).copy_, source)


def _at_odd_offsets(make: Maker) -> Maker:
    """Weights and gradients as views of flat buffers, as under ZeRO, FSDP1 or DDP's buckets."""

    def shifted(tensor: Any) -> torch.Tensor:
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    def make_shifted(params: peers.Params) -> Contender:
        for param in params:
            param.data, param.grad = shifted(param.data), shifted(param.grad)
        return make(params)

    return make_shifted


def _in_channels_last(make: Maker) -> Maker:
    def make_permuted(params: peers.Params) -> Contender:
        for param in (each for each in params if each.dim() == 4):
            pair: Any = param.data, param.grad
            param.data, param.grad = (x.contiguous(memory_format=torch.channels_last) for x in pair)
        return make(params)

    return make_permuted


def _schedule_free(params: peers.Params) -> Contender:
    (optimizer := FusedAdamWScheduleFree(params, peers.LR, **SEVEN_BYTES)).train()
    return optimizer.step


_PORTABLE = "7 bytes, portable"
_ADAM, _TORCH = "FusedAdam", "torch AdamW(fused=True)"
_CLIPPED, _COPY = "torch: clip, fused step", "a copy of the same bytes"
_MAKERS: dict[str, Maker] = {
    _ADAM: _ours(FusedAdam),
    "FusedAdam, clipping": _ours(FusedAdam, max_grad_norm=MAX_GRAD_NORM),
    "FusedAdam, masters": _ours(FusedAdam, master_weights=True),
    "FusedAdam, nearest": _ours(FusedAdam, stochastic_rounding=False),
    "FusedAdam, 7 bytes": _ours(FusedAdam, **SEVEN_BYTES),
    "FusedAdam, 7 bytes, clipping": _ours(FusedAdam, **SEVEN_BYTES, max_grad_norm=MAX_GRAD_NORM),
    _PORTABLE: _ours(FusedAdam, **SEVEN_BYTES),
    "torch: copy, clip, fused step, copy": peers.torch_mastered,
    "bitsandbytes AdamW8bit": peers.bitsandbytes_adamw,
    "torchao AdamW8bit": peers.torchao_adamw,
    "FusedAdafactor": _ours(FusedAdafactor),
    "torch.optim.Adafactor": _ours(torch.optim.Adafactor),
    "FusedLamb": _ours(FusedLamb),
    "FusedLion": _ours(FusedLion),
    "FusedSGD": _ours(FusedSGD, momentum=0.9),
    "torch SGD(fused=True)": _ours(torch.optim.SGD, momentum=0.9, fused=True),
    "FusedMuon": _ours(FusedMuon),
    "torch.optim.Muon": _ours(torch.optim.Muon),
    "FusedAdagrad": _ours(FusedAdagrad),
    "FusedAdam, amsgrad": _ours(FusedAdam, amsgrad=True),
    "torch, amsgrad": _ours(torch.optim.AdamW, amsgrad=True, fused=True),
    _TORCH: peers.torch_fused_adamw,
    _CLIPPED: peers.torch_clipped,
    _COPY: _copy,
    "a copy that moves 12 bytes": partial(_copy, moved=6),
    "7 bytes, channels_last": _in_channels_last(_ours(FusedAdam, **SEVEN_BYTES)),
    "FusedAdafactor, channels_last": _in_channels_last(_ours(FusedAdafactor)),
    "FusedProdigy, 11 bytes": _ours(FusedProdigy, growth_rate=1.0, **SEVEN_BYTES),
    "FusedAdamWScheduleFree, 8 bytes": _schedule_free,
    "FusedEMA": lambda params: FusedEMA(params).update,
    "FusedAdam, odd offsets": _at_odd_offsets(_ours(FusedAdam)),
    "torch, odd offsets": _at_odd_offsets(peers.torch_fused_adamw),
}


def _cases() -> Iterator[tuple[str, Shapes, torch.dtype, Mapping[str, float | None]]]:
    """Ours is the first contender. The targets are an H100's."""
    for name, shapes in {"GPT-2": GPT2, "1,000 small": SMALL}.items():
        targets = {_TORCH: 1.0, _COPY: 0.85} if shapes is GPT2 else {_TORCH: 2.0}
        yield f"Adam, fp32, {name}", shapes, torch.float32, {_ADAM: None, **targets}
        clipping = {"FusedAdam, clipping": None, _CLIPPED: 1.3}
        yield f"Adam, fp32 with clipping, {name}", shapes, torch.float32, clipping
        yield f"LAMB, fp32, {name}", shapes, torch.float32, {"FusedLamb": None, _ADAM: 1 / 1.6}
    for rule, rows in {
        "Lion": ["FusedLion", _ADAM],
        "SGD with momentum": ["FusedSGD", "torch SGD(fused=True)"],
        "Adagrad": ["FusedAdagrad", _ADAM],
        "Adafactor": ["FusedAdafactor", "torch.optim.Adafactor"],
        "AMSGrad": ["FusedAdam, amsgrad", "torch, amsgrad"],
    }.items():
        yield f"{rule}, fp32, GPT-2", GPT2, torch.float32, dict.fromkeys(rows)
    muons = dict.fromkeys(["FusedMuon", "torch.optim.Muon"])
    matrices = GPT2_MATRICES if DEVICE != "cpu" else [(8, 32)] * 3
    yield "Muon, fp32, GPT-2's matrices", matrices, torch.float32, muons
    narrow = [_ADAM, "FusedAdam, nearest", "FusedAdam, masters", _TORCH, _COPY]
    yield "Adam, bf16, GPT-2", GPT2, torch.bfloat16, dict.fromkeys(narrow)
    mixed = {"FusedAdam, 7 bytes, clipping": None, "torch: copy, clip, fused step, copy": 2.5}
    yield "Adam in 7 bytes with clipping, GPT-2", GPT2, torch.bfloat16, mixed
    eight = {"FusedAdam, 7 bytes": None, "a copy that moves 12 bytes": 0.85}
    for package in filter(importlib.util.find_spec, ["bitsandbytes", "torchao"]):
        eight[f"{package} AdamW8bit"] = 1.0
    yield "Adam in 7 bytes, GPT-2", GPT2, torch.bfloat16, eight
    models = {"a UNet": UNET, "experts": EXPERTS, "an audio model": AUDIO, "LoRA": LORA_448}
    for name, shapes in models.items():
        rows = ["FusedAdam, 7 bytes", "a copy that moves 12 bytes", "FusedAdafactor"]
        rows += ["FusedProdigy, 11 bytes", "FusedAdamWScheduleFree, 8 bytes", "FusedEMA"]
        rows += ["7 bytes, channels_last", "FusedAdafactor, channels_last"] * (shapes is UNET)
        yield f"bf16, {name}", shapes, torch.bfloat16, dict.fromkeys(rows)
    portable = {_PORTABLE: None, "FusedAdam, 7 bytes": 1 / 3}
    yield "The portable kernels, a Llama of 1B", LLAMA_1B, torch.bfloat16, portable
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        odd = ["FusedAdam, odd offsets", "torch, odd offsets", _ADAM]
        yield f"Adam, {name} at odd offsets, GPT-2", GPT2, dtype, dict.fromkeys(odd)


def _repeat(step: Contender, is_portable: bool) -> None:
    key = torch.device(DEVICE).type.upper()
    with portable_kernels(key) if is_portable else contextlib.nullcontext():
        for _ in range(STEPS_IN_A_SAMPLE):
            step()


def run(options: argparse.Namespace) -> Iterator[Result]:
    on_gpu = DEVICE != "cpu"
    settle = torch.get_device_module(DEVICE).synchronize
    where = torch.cuda.get_device_name(DEVICE) if on_gpu else "the CPU, as a rehearsal"
    for title, shapes, dtype, rows in _cases():
        if options.only not in title:
            continue
        shapes = shapes if on_gpu else shapes[-1 if shapes is LLAMA_1B else -3 :]
        steps = {name: _MAKERS[name](parameters(shapes, dtype, DEVICE)) for name in rows}
        contenders = {
            name: partial(_repeat, step, name == _PORTABLE) for name, step in steps.items()
        }
        targets = {name: target for name, target in rows.items() if target}
        result = compare(title, contenders, options.rounds, targets, settle)
        del steps, contenders
        for samples in result.samples.values():
            samples[:] = [seconds / STEPS_IN_A_SAMPLE for seconds in samples]
        result.notes.append(f"On {where}.")
        yield result
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # the host's cores do the offloaded work
    shapes = GPT2 if on_gpu else GPT2[-4:]
    if options.only in gpu_offload.TITLE:
        yield gpu_offload.measure(shapes, DEVICE, options.rounds)
    if options.only in gpu_offload.BACKWARD_TITLE:
        yield gpu_offload.measure_backward(shapes, DEVICE, options.rounds)
    if options.only in gpu_weights.TITLE:
        yield gpu_weights.measure(DEVICE, options.rounds)
