"""Fine-tunes a language model with a compiled forward pass and a compiled optimizer step.

python examples/finetune.py                          # distilgpt2 on Python's own help texts
python examples/finetune.py --model tiny             # no download
python examples/finetune.py --optimizer lion --text notes.txt
python examples/finetune.py --seven-bytes            # 8-bit state, and 8 bits beside bf16 weights
python examples/finetune.py --swap-dir /mnt/nvme     # the optimizer's state in a file there
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from language_model import (
    Corpus,
    built_in_text,
    compute_in_float32,
    load_model,
    loss_of,
    muon_groups,
)
from tqdm import tqdm

from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion, FusedMuon

MAX_GRAD_NORM = 1.0
# Each with a learning rate for a pretrained model. Lion's update is larger than Adam's, and LAMB's
# is relative to the weights.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "adam": (FusedAdam, 1e-4),
    "lion": (FusedLion, 2e-5),
    "lamb": (FusedLamb, 5e-3),
    "muon": (partial(FusedMuon, adjust_lr_fn="match_rms_adamw"), 2e-4),
}


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a causal language model's hub name or folder, or 'tiny' for a built-in one",
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument(
        "--swap-dir", type=Path, metavar="DIR", help="keep the optimizer's state there"
    )
    parser.add_argument(
        "--seven-bytes",
        action="store_true",
        help="bfloat16 weights with 8 extra bits, and 8-bit state",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps: expected at least 1, got {options.steps}")
    try:
        options.device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {options.device}: {error}")
    return parser, options


def median_times(steps: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Milliseconds for each, taking turns."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(9):
        for step, times in zip(steps, samples, strict=True):
            start = time.perf_counter()
            step()
            torch.get_device_module(device).synchronize()
            times.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times) for times in samples]


def bytes_a_parameter(optimizer: torch.optim.Optimizer) -> float:
    held: list[list[Any]] = [[p, p.grad, *state.values()] for p, state in optimizer.state.items()]
    return sum(t.nbytes for each in held for t in each) / sum(p.numel() for p in optimizer.state)


def torch_step(model: torch.nn.Module) -> Callable[[], None]:
    """The fastest that torch offers for a clipped step, on a float32 copy of the model."""
    params = list(copy.deepcopy(model).float().parameters())
    for param, original in zip(params, model.parameters(), strict=True):
        param.grad = None if original.grad is None else original.grad.to(param, copy=True)
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM, foreach=True)
        optimizer.step()

    return step


def main() -> None:
    parser, options = parse_arguments()
    torch.manual_seed(0)
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else built_in_text()
    except (OSError, UnicodeError) as error:
        parser.error(f"--text {options.text}: expected a UTF-8 text file: {error}")
    try:
        model, encode = load_model(options.model)
        corpus = Corpus(encode(text), options.device)
    except OSError as error:
        parser.error(f"--model {options.model}: {error}\nWith no network, try --model tiny.")
    except ValueError as error:
        parser.error(str(error))
    model.to(options.device)

    make, lr = OPTIMIZERS[options.optimizer]
    if options.model == "tiny":
        lr *= 20  # it starts from random weights
    if options.swap_dir:
        make = partial(make, swap_dir=options.swap_dir)
    if options.seven_bytes:
        pretrained = model.state_dict()
        model.bfloat16()
        make = partial(make, state_dtype=torch.int8, extra_weight_bits=8)
    params = muon_groups(model) if options.optimizer == "muon" else model.parameters()
    try:
        optimizer = make(params, lr=lr, weight_decay=0.01, max_grad_norm=MAX_GRAD_NORM)
    except OSError as error:
        parser.error(f"--swap-dir: {error}")
    if options.seven_bytes:
        optimizer.set_master_weights(model, pretrained)
        compute_in_float32(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)
    compiled_loss = torch.compile(loss_of)
    compiled_step = torch.compile(optimizer.step, fullgraph=True)

    before = corpus.held_out_loss(model)
    print("The first step compiles, which takes a minute or two.")
    with tqdm(range(options.steps), unit="step") as progress:
        for _ in progress:
            optimizer.zero_grad()
            loss = compiled_loss(model, corpus.batch())
            loss.backward()
            compiled_step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}")
    print(f"Held-out loss: {before:.4f} before, {corpus.held_out_loss(model):.4f} after")
    print(f"Bytes a parameter, with weight and gradient: {bytes_a_parameter(optimizer):.2f}")

    ours, theirs = median_times([compiled_step, torch_step(model)], options.device)
    print(f"Step with clipping: {type(optimizer).__name__} {ours:.1f} ms, ", end="")
    print(f"torch's clip_grad_norm_ and AdamW(fused=True) {theirs:.1f} ms")


if __name__ == "__main__":
    main()
