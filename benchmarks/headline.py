"""The README's table and chart: bytes and time of AdamW with clipping, beside every peer."""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchops_ds.optim import FusedAdafactor, FusedAdam

from . import peers
from .harness import Contender, Result, compare
from .peers import MAX_GRAD_NORM, SEVEN_BYTES
from .workloads import GPT2, parameters

_OURS = "torchops_ds"

Maker = Callable[[peers.Params], Contender]


def _ours(**options: Any) -> Maker:
    options.update(weight_decay=peers.WEIGHT_DECAY, max_grad_norm=MAX_GRAD_NORM)
    return lambda params: FusedAdam(params, peers.LR, **options).step


def _adafactor(params: peers.Params) -> Contender:
    options: dict[str, Any] = {"scale_parameter": False, "relative_step": False}
    return FusedAdafactor(params, peers.LR, **options, max_grad_norm=MAX_GRAD_NORM).step


_ROWS: dict[str, tuple[torch.dtype, Maker, bool]] = {
    f"{_OURS}, 8-bit state, bf16 + 8 bits": (torch.bfloat16, _ours(**SEVEN_BYTES), False),
    f"{_OURS}, 8-bit state, bf16": (
        torch.bfloat16,
        _ours(state_dtype=torch.int8),
        False,
    ),
    f"{_OURS}, Adafactor, bf16": (torch.bfloat16, _adafactor, False),
    "bitsandbytes, 8-bit state, fp32": (torch.float32, peers.bitsandbytes_adamw, True),
    "bitsandbytes, 8-bit state, bf16": (torch.bfloat16, peers.bitsandbytes_adamw, True),
    "torchao, 8-bit state, bf16": (torch.bfloat16, peers.torchao_adamw, True),
    f"{_OURS}, fp32": (torch.float32, _ours(), False),
    "torch fused, fp32": (torch.float32, peers.torch_fused_adamw, True),
    "DeepSpeed, fp32": (torch.float32, peers.deepspeed_cpu_adam, True),
}
"""The weights' dtype, the step, and whether clip_grad_norm_ must come before it."""


def _bytes_of(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes if torch.is_tensor(tensor) else 0


def _bytes_a_parameter(step: Any) -> float:
    states = step.__self__.state.items()
    held = (each for param, state in states for each in (param, param.grad, *state.values()))
    return sum(map(_bytes_of, held)) / sum(map(math.prod, GPT2))


def _write_chart(result: Result, sizes: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    names, times = list(sizes), [1e3 * result.median(name) for name in sizes]
    colors = ["#1f6feb" if name.startswith(_OURS) else "#9aa4af" for name in names]
    for panel, values, title, form in [
        (left, list(sizes.values()), "Bytes a parameter", "{:.1f}"),
        (right, times, "Milliseconds a step (log scale)", "{:,.0f}"),
    ]:
        bars = panel.barh(names, values, color=colors, log=panel is right)
        panel.bar_label(bars, fmt=form, padding=3, fontsize=9)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(which="both", labelsize=9, length=0, labelbottom=False)
        panel.set(frame_on=False)
        panel.margins(x=0.2)
    right.set_xlim(left=min(times) / 3)
    left.invert_yaxis()
    figure.savefig(path, dpi=110)


def run(options: argparse.Namespace) -> Iterator[Result]:
    title = "AdamW with clipping beside every peer, GPT-2"
    if options.only not in title:
        return
    contenders, sizes = {}, {}
    for name, (dtype, make, clips_apart) in _ROWS.items():
        step = make(params := parameters(GPT2, dtype))
        step()
        sizes[name] = _bytes_a_parameter(step)
        contenders[name] = peers.clipped(params, step) if clips_apart else step
    result = compare(title, contenders, options.rounds, warmup=1)
    result.notes += [f"{name}: {size:.2f} bytes a parameter" for name, size in sizes.items()]
    _write_chart(result, sizes, options.out / "headline.png")
    yield result
