"""Trains a small GPT-2 from scratch with AdamW, Muon and its variants, and plots the loss.

Each optimizer first looks for its learning rate, on a seed that is not reported. It halves or
doubles the rate until both neighbours of the best one are worse.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from language_model import Corpus, built_in_text, load_model, loss_of
from matplotlib.figure import Figure

from torchops_ds.optim import FusedAdamW, FusedMuon

Builder = Callable[[torch.nn.Module, float], list[torch.optim.Optimizer]]
Curve = dict[int, float]

FIRST_RATE, WEIGHT_DECAY, POINTS = 8e-3, 0.1, 10
MUON: dict[str, Any] = {"weight_decay": WEIGHT_DECAY, "adjust_lr_fn": "match_rms_adamw"}
VARIANTS: dict[str, dict[str, Any]] = {
    "Polar Express": {"ns_coefficients": "polar_express"},
    "NorMuon": {"normuon_beta": 0.95},
    "cautious decay": {"cautious_decay": True},
}


def torchs_pair(model: torch.nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    """The parameters that `FusedMuon(model)` picks, but with Q, K and V as one matrix."""
    hidden = [p for p in model.get_submodule("transformer.h").parameters() if p.dim() == 2]
    others = [param for param in model.parameters() if param not in set(hidden)]
    adamw = torch.optim.AdamW(others, lr, weight_decay=WEIGHT_DECAY)
    return [torch.optim.Muon(hidden, lr, **MUON), adamw]


def muon(**options: Any) -> Builder:
    return lambda model, lr: [FusedMuon(model, lr, **MUON, **options)]


RUNS: dict[str, Builder] = {
    "AdamW": lambda model, lr: [FusedAdamW(model.parameters(), lr, weight_decay=WEIGHT_DECAY)],
    "torch's Muon": torchs_pair,
    "Muon": muon(),
    "8-bit state": muon(state_dtype=torch.int8),
    **{name: muon(**options) for name, options in VARIANTS.items()},
    "all three": muon(**{key: v for options in VARIANTS.values() for key, v in options.items()}),
}


def train(name: str, lr: float, seed: int, steps: int) -> Curve:
    torch.manual_seed(seed)
    model, encode = load_model("tiny")
    corpus, optimizers = Corpus(encode(built_in_text()), torch.device("cpu")), RUNS[name](model, lr)

    def warm_up_and_decay(step: int) -> float:
        """AdamW trains far worse without the warm-up and the clipping."""
        return min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, warm_up_and_decay) for each in optimizers]
    curve = {}
    for step in range(1, steps + 1):
        model.zero_grad()
        loss_of(model, corpus.batch()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % max(steps // POINTS, 1) == 0 or step == steps:
            curve[step] = corpus.held_out_loss(model)
    return curve


def best_rate(name: str, seed: int, steps: int) -> float:
    @functools.cache
    def loss_at(lr: float) -> float:
        loss = train(name, lr, seed, steps)[steps]
        print(f"{name} tries lr {lr:g}: {loss:.3f}", flush=True)
        return math.inf if math.isnan(loss) else loss

    lr = FIRST_RATE
    while (best := min([lr, lr / 2, lr * 2], key=loss_at)) != lr:
        lr = best
    return lr


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, seeds in curves.items():
        steps, losses = list(seeds[0]), list(zip(*(c.values() for c in seeds), strict=True))
        axes.plot(steps, [*map(statistics.mean, losses)], label=label)
        axes.fill_between(steps, [*map(min, losses)], [*map(max, losses)], alpha=0.12)
    axes.set(xlabel="step", ylabel="held-out loss: mean and range over the seeds")
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, help="one rate for all, in place of the search")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path("muon.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)  # the model is too small to gain from more

    curves = {}
    for name in options.only:
        lr = options.lr or best_rate(name, options.seeds, options.steps)
        seeds = [train(name, lr, seed, options.steps) for seed in range(options.seeds)]
        last = ", ".join(f"{curve[options.steps]:.3f}" for curve in seeds)
        print(f"{name}, lr {lr:g}: held-out loss {last}", flush=True)
        curves[f"{name}, lr {lr:g}"] = seeds
    plot(curves, options.out)


if __name__ == "__main__":
    main()
