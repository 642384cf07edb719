"""Fine-tunes a language model in 7 bytes a parameter, and again in float32 with torch's AdamW.

python examples/finetune.py                          # distilgpt2 on Python's own help texts
python examples/finetune.py --model tiny             # no download
python examples/finetune.py --optimizer lion --text notes.txt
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
from language_model import Corpus, built_in_text, compute_in_float32, load_model, loss_of
from tqdm import tqdm

from torchops_ds.optim import FusedAdamW, FusedLamb, FusedLion, FusedMuon

# Each with a learning rate for a pretrained model. Lion's update is larger than Adam's, and LAMB's
# is relative to the weights.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "adam": (FusedAdamW, 1e-4),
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


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    corpus: Corpus,
    steps: int,
    compiled: bool,
) -> Callable[[], object]:
    """An ordinary loop. Returns the step that it has used."""
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    forward = torch.compile(loss_of, disable=not compiled)
    step = torch.compile(optimizer.step, fullgraph=True, disable=not compiled)
    with tqdm(range(steps), desc=type(optimizer).__name__, unit="step") as progress:
        for _ in progress:
            optimizer.zero_grad()
            loss = forward(model, corpus.batch())
            loss.backward()
            step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}")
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
        corpora = [Corpus(encode(text), options.device) for _ in range(2)]  # the same batches
    except OSError as error:
        parser.error(f"--model {options.model}: {error}\nWith no network, try --model tiny.")
    except ValueError as error:
        parser.error(str(error))
    wide = copy.deepcopy(model.to(options.device))
    before = corpora[0].held_out_loss(wide)

    make, lr = OPTIMIZERS[options.optimizer]
    boost = 20 if options.model == "tiny" else 1  # it starts from random weights
    if options.swap_dir:
        make = partial(make, swap_dir=options.swap_dir)
    model.bfloat16()
    params = model if options.optimizer == "muon" else model.parameters()
    try:
        optimizer = make(params, lr=boost * lr, state_dtype=torch.int8, extra_weight_bits=8)
    except OSError as error:
        parser.error(f"--swap-dir: {error}")
    compute_in_float32(model)
    adamw = torch.optim.AdamW(wide.parameters(), lr=boost * OPTIMIZERS["adam"][1], fused=True)

    print("The first step compiles, which takes a minute or two.")
    our_step = train(model, optimizer, corpora[0], options.steps, compiled=True)
    their_step = train(wide, adamw, corpora[1], options.steps, compiled=False)
    losses = [corpora[0].held_out_loss(each) for each in (model, wide)]
    times = median_times([our_step, their_step], options.device)

    print(f"Held-out loss before: {before:.4f}")
    for each, loss, time_of_step in zip((optimizer, adamw), losses, times, strict=True):
        name = "torch's AdamW in float32" if each is adamw else type(each).__name__
        size = f"{bytes_a_parameter(each):.2f} bytes a parameter"
        print(f"{name}: held-out loss {loss:.4f}, {size}, {time_of_step:.1f} ms a step")


if __name__ == "__main__":
    main()
