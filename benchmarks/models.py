"""Every class in every encoding on the tensors of five kinds of model, by its time for a byte."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torchops_ds import optim
from torchops_ds.cli.table import format_table

from . import workloads
from .harness import Result, compare
from .peers import SEVEN_BYTES
from .workloads import parameters

TITLE = "Time for a byte, against Adam on GPT-2"
_TARGET, _SHOWN = 4, 20

MODELS: dict[str, tuple[workloads.Shapes, bool]] = {
    "language model": (workloads.GPT2[1:50], False),
    "UNet": (workloads.UNET, False),
    "UNet, channels_last": (workloads.UNET, True),
    "experts": (workloads.EXPERTS, False),
    "audio": (workloads.AUDIO, False),
    "LoRA": (workloads.LORA_448, False),
}
"""The shapes, and whether convolutions are channels_last."""
ENCODINGS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "fp32, 8-bit state": (torch.float32, {"state_dtype": torch.int8}),
    "bf16": (torch.bfloat16, {}),
    "bf16, masters": (torch.bfloat16, {"master_weights": True}),
    "bf16, 16 extra bits": (torch.bfloat16, {"extra_weight_bits": 16}),
    "bf16, 8-bit state": (torch.bfloat16, {"state_dtype": torch.int8}),
    "7 bytes": (torch.bfloat16, SEVEN_BYTES),
    "fp16": (torch.float16, {}),
}
CLASSES: dict[str, Callable[..., Any]] = {
    "AdamW": optim.FusedAdamW,
    "AMSGrad": partial(optim.FusedAdamW, amsgrad=True),
    "Lion": optim.FusedLion,
    "LAMB": optim.FusedLamb,
    "SGD": optim.FusedSGD,
    "SGD, momentum": partial(optim.FusedSGD, momentum=0.9),
    "Adagrad": optim.FusedAdagrad,
    "Adafactor": optim.FusedAdafactor,
    "Adafactor, momentum": partial(optim.FusedAdafactor, beta1=0.9),
    "Prodigy": partial(optim.FusedProdigy, growth_rate=1.0),
    "Prodigy, slice_p=11": partial(optim.FusedProdigy, growth_rate=1.0, slice_p=11),
    "Schedule-Free": optim.FusedAdamWScheduleFree,
}


def _bytes_of(optimizer: Any) -> float:
    """Of its weights, gradients and state."""
    count = sum(param.numel() for param in optimizer.param_groups[0]["params"])
    return optimizer.explain().device_bytes * count


def _made(name: str, params: Any, mode: dict[str, Any]) -> Any:
    optimizer = CLASSES[name](params, lr=1e-5, **mode)
    getattr(optimizer, "train", list)()
    return optimizer


def run(options: argparse.Namespace) -> Iterator[Result]:
    wide, rows = _made("AdamW", parameters(workloads.GPT2), {}), []
    for encoding, (dtype, mode) in ENCODINGS.items():
        adam = _made("AdamW", parameters(workloads.GPT2, dtype), mode)
        for model, (shapes, channels_last) in MODELS.items():
            names = [x for x in CLASSES if options.only in f"{TITLE}: {x}; {encoding}; {model}"]
            if not names:
                continue
            params = parameters(shapes, dtype, channels_last=channels_last)
            every = {"alike": adam, "fp32": wide, **{x: _made(x, params, mode) for x in names}}
            steps = {name: each.step for name, each in every.items()}
            result = compare(model, steps, max(options.rounds // 4, 1), warmup=1)
            costs = {name: result.ratio(name) / _bytes_of(each) for name, each in every.items()}
            rows += [
                (costs[x] / costs["alike"], costs[x] / costs["fp32"], x, encoding, model)
                for x in names
            ]
    if rows:
        rows.sort(reverse=True)
        header = "Adam in that encoding", "in fp32", "class", "encoding", "model"
        table = [header, *((f"{alike:.2f}", f"{fp32:.2f}", *rest) for alike, fp32, *rest in rows)]
        (options.out / "models.txt").write_text(format_table(table))
        notes = [format_table(table[: _SHOWN + 1])]
        for name, column in zip(header, ([x[0] for x in rows], [x[1] for x in rows]), strict=False):
            median, missed = statistics.median(column), sum(x > _TARGET for x in column)
            notes.append(
                f"{name}: the median of {len(rows)} is {median:.2f}, {missed} are over {_TARGET}."
            )
        yield Result(TITLE, {}, notes=notes)
