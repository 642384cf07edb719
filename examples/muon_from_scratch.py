"""Trains a small GPT-2 from scratch with FusedMuon, and with torch's Muon beside its AdamW."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from language_model import Corpus, built_in_text, load_model, loss_of

from torchops_ds.optim import FusedMuon

OPTIONS: dict[str, Any] = {"lr": 2e-3, "weight_decay": 0.1}
ADJUSTED: dict[str, Any] = {**OPTIONS, "adjust_lr_fn": "match_rms_adamw"}


def torchs_pair(model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """By hand, what `FusedMuon(model)` finds in the modules."""
    hidden = [p for p in model.get_submodule("transformer.h").parameters() if p.dim() == 2]
    others = [param for param in model.parameters() if param not in set(hidden)]
    return [torch.optim.Muon(hidden, **ADJUSTED), torch.optim.AdamW(others, **OPTIONS)]


RUNS: dict[str, Callable[[torch.nn.Module], list[torch.optim.Optimizer]]] = {
    "torch's Muon and AdamW": torchs_pair,
    "FusedMuon": lambda model: [FusedMuon(model, **ADJUSTED)],
    "FusedMuon, 8-bit state": lambda model: [FusedMuon(model, **ADJUSTED, state_dtype=torch.int8)],
}


def last_loss(name: str, seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    model, encode = load_model("tiny")
    corpus, optimizers = Corpus(encode(built_in_text()), torch.device("cpu")), RUNS[name](model)
    schedules = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, steps) for each in optimizers]
    for _ in range(steps):
        model.zero_grad()
        loss_of(model, corpus.batch()).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    return corpus.held_out_loss(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in RUNS:
        losses = [last_loss(name, seed, options.steps) for seed in range(options.seeds)]
        print(f"{name}: held-out loss {', '.join(f'{loss:.3f}' for loss in losses)}", flush=True)


if __name__ == "__main__":
    main()
