"""Plots the held-out loss of Adam in each precision mode, of Adafactor, and of bitsandbytes.

python examples/precision_modes.py
python examples/precision_modes.py --model tiny --steps 2000 --lr 2e-3 --decay --seeds 3
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch
from language_model import Corpus, built_in_text, compute_in_float32, load_model, loss_of
from matplotlib.figure import Figure
from tqdm import trange

from torchops_ds.optim import FusedAdafactor, FusedAdam

MODES: dict[str, tuple[torch.dtype, dict[str, Any], str]] = {
    "fp32": (torch.float32, {}, "-"),
    "bf16": (torch.bfloat16, {}, "-"),
    "bf16, master weights": (torch.bfloat16, {"master_weights": True}, "--"),
    "bf16, rounded to nearest": (torch.bfloat16, {"stochastic_rounding": False}, ":"),
    "bf16, 7 bytes": (torch.bfloat16, {"state_dtype": torch.int8, "extra_weight_bits": 8}, "-."),
    "bf16, Adafactor": (torch.bfloat16, {"scale_parameter": False, "relative_step": False}, "--"),
}
PEER = "fp32, bitsandbytes' 8-bit state"
if importlib.util.find_spec("bitsandbytes"):
    MODES[PEER] = (torch.float32, {}, ":")
POINTS = 6


def optimizer_for(mode: str, model: torch.nn.Module, lr: float) -> Any:
    if mode != PEER:
        kind = FusedAdafactor if "Adafactor" in mode else FusedAdam
        return kind(model.parameters(), lr=lr, max_grad_norm=1.0, **MODES[mode][1])
    from bitsandbytes.optim import AdamW8bit

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    optimizer = AdamW8bit(model.parameters(), lr=lr, weight_decay=0)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def losses(mode: str, seed: int, options: argparse.Namespace) -> dict[int, float]:
    torch.manual_seed(seed)
    model, encode = load_model(options.model)
    corpus = Corpus(encode(built_in_text()), torch.device("cpu"))
    pretrained = model.state_dict()
    optimizer = optimizer_for(mode, model.to(MODES[mode][0]), options.lr)
    if "master_weights" in MODES[mode][1]:
        optimizer.set_master_weights(model, pretrained)
    compute_in_float32(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 1 - options.decay, options.steps)
    points = {0: corpus.held_out_loss(model)}
    for step in trange(1, options.steps + 1, desc=mode, unit="step"):
        optimizer.zero_grad()
        loss_of(model, corpus.batch()).backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // POINTS, 1) == 0 or step == options.steps:
            points[step] = corpus.held_out_loss(model)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or 'tiny'")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--decay", action="store_true", help="take lr down to 0")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each mode, from new weights")
    parser.add_argument("--only", nargs="+", choices=MODES, default=MODES, metavar="MODE")
    parser.add_argument("--out", type=Path, default=Path("precision.png"))
    options = parser.parse_args()

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, mode in enumerate(options.only):
        for seed in range(options.seeds):
            points = losses(mode, seed, options)
            print(f"{mode}: {points[0]:.4f} before, {points[options.steps]:.4f} after", flush=True)
            style, label = f"C{number}{MODES[mode][2]}", None if seed else mode
            axes.plot(list(points), list(points.values()), style, label=label, linewidth=2)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.set_title(f"{options.model}, lr {options.lr:g}", parse_math=False)
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
