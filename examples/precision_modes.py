"""Plots the held-out loss of Adam in each precision mode, and of Adafactor.

python examples/precision_modes.py
python examples/precision_modes.py --model tiny --steps 2000 --lr 2e-3 --decay --seeds 3
python examples/precision_modes.py --only fp32 "bf16, torchao"  # or another library's AdamW
"""

import argparse
import pkgutil
from pathlib import Path
from typing import Any

import torch
from language_model import Corpus, built_in_text, compute_in_float32, load_model, loss_of
from matplotlib.figure import Figure
from tqdm import trange

from torchops_ds.optim import FusedAdafactor, FusedAdam

MODES: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16": {},
    "bf16, master weights": {"master_weights": True},
    "bf16, rounded to nearest": {"stochastic_rounding": False},
    "bf16, 7 bytes": {"state_dtype": torch.int8, "extra_weight_bits": 8},
    "bf16, 6 bytes": {"state_dtype": torch.int8},
    "bf16, Adafactor": {"scale_parameter": False, "relative_step": False},
}
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp32, torch": ("torch.optim:AdamW", {"fused": True}),
    "fp32, DeepSpeed": ("deepspeed.ops.adam:DeepSpeedCPUAdam", {}),
    "fp32, bitsandbytes": ("bitsandbytes.optim:AdamW8bit", {}),
    "bf16, bitsandbytes": ("bitsandbytes.optim:AdamW8bit", {}),
    "bf16, torchao": ("torchao.optim:AdamW8bit", {"bf16_stochastic_round": True}),
}
POINTS, LINE_STYLES = 6, ["-", "--", "-.", ":"]


def optimizer_for(mode: str, model: torch.nn.Module, lr: float) -> Any:
    if mode in MODES:
        kind = FusedAdafactor if "Adafactor" in mode else FusedAdam
        return kind(model.parameters(), lr=lr, max_grad_norm=1.0, **MODES[mode])

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    name, options = PEERS[mode]
    optimizer = pkgutil.resolve_name(name)(model.parameters(), lr=lr, weight_decay=0, **options)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def losses(mode: str, seed: int, options: argparse.Namespace) -> dict[int, float]:
    torch.manual_seed(seed)
    model, encode = load_model(options.model)
    corpus = Corpus(encode(built_in_text()), torch.device("cpu"))
    pretrained = model.state_dict()
    model.to(torch.float32 if mode.startswith("fp32") else torch.bfloat16)
    optimizer = optimizer_for(mode, model, options.lr)
    if "master weights" in mode:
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
    parser.add_argument(
        "--only", nargs="+", choices=[*MODES, *PEERS], default=MODES, metavar="MODE"
    )
    parser.add_argument("--out", type=Path, default=Path("precision.png"))
    options = parser.parse_args()

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, mode in enumerate(options.only):
        for seed in range(options.seeds):
            points = losses(mode, seed, options)
            print(f"{mode}: {points[0]:.4f} before, {points[options.steps]:.4f} after", flush=True)
            style = f"C{number % 10}{LINE_STYLES[number % len(LINE_STYLES)]}"
            label = None if seed else mode
            axes.plot(list(points), list(points.values()), style, label=label, linewidth=2)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.set_title(f"{options.model}, lr {options.lr:g}", parse_math=False)
    axes.legend(frameon=False, fontsize=9, loc="lower left")
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
