"""Every class in every encoding on the tensors of five kinds of model, by its time for a byte."""

import argparse
import itertools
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

TITLE = "Time for a byte, against Adam in fp32 on GPT-2"
_TARGET, _SHOWN = 4, 25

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
}


def _bytes_of(optimizer: Any) -> float:
    """Of its weights, gradients and state."""
    count = sum(param.numel() for param in optimizer.param_groups[0]["params"])
    return optimizer.explain().device_bytes * count


def run(options: argparse.Namespace) -> Iterator[Result]:
    headline, rows = optim.FusedAdamW(parameters(workloads.GPT2)), []
    for model, encoding in itertools.product(MODELS, ENCODINGS):
        (shapes, channels_last), (dtype, mode) = MODELS[model], ENCODINGS[encoding]
        names = [x for x in CLASSES if options.only in f"{TITLE}: {x}; {encoding}; {model}"]
        if not names:
            continue
        params = parameters(shapes, dtype, channels_last=channels_last)
        every = {name: CLASSES[name](params, lr=1e-5, **mode) for name in names}
        steps = {"headline": headline.step, **{name: each.step for name, each in every.items()}}
        result = compare(model, steps, max(options.rounds // 4, 1), warmup=1)
        for name, each in every.items():
            slowness = result.ratio(name) * _bytes_of(headline) / _bytes_of(each)
            rows.append((slowness, name, encoding, model, f"{result.median(name) * 1e3:.3g}"))
    if rows:
        rows.sort(reverse=True)
        header = "times as slow", "class", "encoding", "model", "ms"
        table = [header, *((f"{x:.2f}", *rest) for x, *rest in rows)]
        (options.out / "models.txt").write_text(format_table(table))
        missed, median = sum(x > _TARGET for x, *_ in rows), rows[len(rows) // 2][0]
        verdict = f"The median of {len(rows)} is {median:.2f}, and {missed} are over {_TARGET}."
        yield Result(TITLE, {}, notes=[format_table(table[: _SHOWN + 1]), verdict])
