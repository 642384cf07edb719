"""Prodigy, Schedule-Free and the average of the weights, against their usual packages in fp32."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchops_ds.optim import FusedAdamWScheduleFree, FusedEMA, FusedProdigy

from .harness import Contender, Result, compare
from .peers import SEVEN_BYTES
from .workloads import GPT2, LORA_448, Shapes, parameters

BF16 = torch.bfloat16
Case = tuple[dict[str, Contender], str]
"""Ours first and the peer second, and a note of the bytes."""


def _bytes(optimizers: dict[str, Any]) -> str:
    """With weights and gradients."""

    def of(optimizer: Any) -> float:
        params = optimizer.param_groups[0]["params"]
        arrays = [
            x for each in optimizer.state.values() for x in each.values() if torch.is_tensor(x)
        ]
        return sum(x.nbytes for x in (*arrays, *params, *params)) / sum(p.numel() for p in params)

    return "Bytes a parameter: " + "; ".join(
        f"{name} {of(x):.2f}" for name, x in optimizers.items()
    )


def _steps(optimizers: dict[str, Any]) -> Case:
    for optimizer in optimizers.values():
        getattr(optimizer, "train", list)()
        optimizer.step()
    return {name: each.step for name, each in optimizers.items()}, _bytes(optimizers)


def _prodigy(shapes: Shapes, **options: Any) -> Case:
    from prodigyopt import Prodigy

    # With the same gradient in every step, the estimate would grow without end.
    options["growth_rate"] = 1.02
    return _steps(
        {
            "ours, bf16": FusedProdigy(parameters(shapes, BF16), **SEVEN_BYTES, **options),
            "prodigyopt": Prodigy(parameters(shapes), **options),
            "ours, fp32": FusedProdigy(parameters(shapes), **options),
        }
    )


def _schedule_free(shapes: Shapes) -> Case:
    from schedulefree import AdamWScheduleFree

    return _steps(
        {
            "ours, bf16": FusedAdamWScheduleFree(parameters(shapes, BF16), **SEVEN_BYTES),
            "schedulefree": AdamWScheduleFree(parameters(shapes)),
            "ours, fp32": FusedAdamWScheduleFree(parameters(shapes)),
        }
    )


def _average(shapes: Shapes) -> Case:
    from diffusers.training_utils import EMAModel

    narrow, wide = parameters(shapes, BF16), parameters(shapes)
    ours, theirs, foreach = FusedEMA(narrow), EMAModel(wide), EMAModel(wide, foreach=True)
    updates: dict[str, Contender] = {
        "ours, bf16": ours.update,
        "diffusers": lambda: theirs.step(wide),
        "diffusers, foreach": lambda: foreach.step(wide),
        "ours, fp32": FusedEMA(wide).update,
    }
    size = sum(x.nbytes for state in ours.state_dict()["state"] for x in state.values())
    return updates, f"Bytes a parameter: ours {size / sum(p.numel() for p in narrow):.2f}"


_CASES: dict[str, tuple[Callable[[Shapes], Case], float]] = {
    "Prodigy": (_prodigy, 4),
    "Prodigy with slice_p=11": (lambda shapes: _prodigy(shapes, slice_p=11), 4),
    "Schedule-Free": (_schedule_free, 6),
    "The average of the weights": (_average, 5),
}


def run(options: argparse.Namespace) -> Iterator[Result]:
    for name, (make, target) in _CASES.items():
        for workload, shapes in {"GPT-2": GPT2, "448 LoRA matrices": LORA_448}.items():
            if options.only in (title := f"{name}, {workload}"):
                contenders, note = make(shapes)
                targets = {[*contenders][1]: target} if shapes is GPT2 else {}
                result = compare(title, contenders, options.rounds, targets)
                result.notes.append(note)
                del contenders
                yield result
