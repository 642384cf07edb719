"""How well each mode trains over 3,000 steps from scratch. It takes an hour of one core."""

import argparse
import multiprocessing
import pkgutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from torchops_ds import optim
from torchops_ds.cli.table import format_table

from .harness import Result
from .peers import SEVEN_BYTES
from .small_transformer import SmallTransformer, batches_and_held_out

STEPS, WARMUP, SEEDS = 3000, 100, (0, 1, 2)
_DECAYS = (0.999, 0.9999)


class Mode(NamedTuple):
    kind: str
    dtype: torch.dtype
    options: dict[str, Any]
    rates: Sequence[float] = (2e-3, 4e-3, 8e-3)
    """The first seed chooses among them."""


FP32, BF16, OURS = torch.float32, torch.bfloat16, "torchops_ds.optim:"
_ADAFACTOR = {"beta1": 0.9, "scale_parameter": False, "relative_step": False}
_UNSCHEDULED = {"warmup_steps": WARMUP}
# Without these, a warm-up inflates the estimate, and Prodigy trains badly in any precision.
_WARMED = {"safeguard_warmup": True, "use_bias_correction": True}
_PRODIGY = {**SEVEN_BYTES, **_WARMED}
COMPARISONS: dict[str, dict[str, Mode]] = {
    "AdamW's modes": {
        "fp32": Mode(OURS + "FusedAdamW", FP32, {}),
        "7 bytes": Mode(OURS + "FusedAdamW", BF16, SEVEN_BYTES),
        "6 bytes": Mode(OURS + "FusedAdamW", BF16, {"state_dtype": torch.int8}),
        "Adafactor, 8-bit momentum": Mode(
            OURS + "FusedAdafactor", BF16, {**_ADAFACTOR, "state_dtype": torch.int8}
        ),
        "bitsandbytes, fp32": Mode("bitsandbytes.optim:AdamW8bit", FP32, {}),
        "bitsandbytes, bf16": Mode("bitsandbytes.optim:AdamW8bit", BF16, {}),
        "torchao, bf16": Mode("torchao.optim:AdamW8bit", BF16, {"bf16_stochastic_round": True}),
    },
    "Prodigy": {
        "prodigyopt, fp32": Mode("prodigyopt:Prodigy", FP32, _WARMED, [1.0]),
        "ours, bf16": Mode(OURS + "FusedProdigy", BF16, _PRODIGY, [1.0]),
        "with slice_p=11": Mode(OURS + "FusedProdigy", BF16, {**_PRODIGY, "slice_p": 11}, [1.0]),
    },
    "Schedule-Free": {
        "schedulefree, fp32": Mode("schedulefree:AdamWScheduleFree", FP32, _UNSCHEDULED, [8e-3]),
        "ours, bf16": Mode(
            OURS + "FusedAdamWScheduleFree", BF16, {**SEVEN_BYTES, **_UNSCHEDULED}, [8e-3]
        ),
    },
}


def _train(
    model: SmallTransformer, mode: Mode, lr: float, seed: int, after_step: Callable[[], object]
) -> torch.Tensor:
    """Returns the held-out rows."""
    batches, held_out = batches_and_held_out(seed)
    optimizer = pkgutil.resolve_name(mode.kind)(
        model.parameters(), lr, weight_decay=0, **mode.options
    )
    has_schedule = "warmup_steps" not in mode.options
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, 1 - step / STEPS) if has_schedule else 1
    )
    getattr(optimizer, "train", list)()
    for _ in range(STEPS):
        model(next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        after_step()
    getattr(optimizer, "eval", list)()
    return held_out


def _new_model(seed: int, dtype: torch.dtype) -> SmallTransformer:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    torch.compiler.config.recompile_limit = 64  # torchao compiles a graph for each shape
    return SmallTransformer().to(dtype)


def _final_loss(mode: Mode, lr: float, seed: int) -> float:
    model = _new_model(seed, mode.dtype)
    return model(_train(model, mode, lr, seed, list)).item()


def _row(pool: Executor, name: str, mode: Mode) -> tuple[str, ...]:
    count = len(mode.rates)
    tried = [*pool.map(_final_loss, [mode] * count, mode.rates, [SEEDS[0]] * count)]
    loss, best = min(zip(tried, mode.rates, strict=True))
    others = [pool.submit(_final_loss, mode, best, seed) for seed in SEEDS[1:]]
    losses = [loss, *(each.result() for each in others)]
    listed = (" ".join(f"{x:.3f}" for x in each) for each in (losses, tried))
    return name, f"{best:g}", f"{statistics.mean(losses):.3f}", *listed


def _averages(seed: int) -> list[tuple[str, ...]]:
    """Beside a run in 7 bytes. An error is a share of how far the exact average has moved."""
    model = _new_model(seed, BF16)
    params: list[Any] = [*model.parameters()]
    start = torch.cat([param.detach().double().flatten() for param in params])
    ours = [optim.FusedEMA(params, decay) for decay in _DECAYS]
    plain = {(x, d): start.to(d, copy=True) for x in _DECAYS for d in (torch.float64, FP32, BF16)}

    def update() -> None:
        weights = torch.cat([param.detach().flatten() for param in params])
        for (decay, dtype), average in plain.items():
            average.sub_((1 - decay) * (average - weights.to(dtype)))
        for each in ours:
            each.update()

    held_out = _train(model, COMPARISONS["AdamW's modes"]["7 bytes"], 4e-3, seed, update)
    rows: list[tuple[str, ...]] = []
    wide = SmallTransformer()
    for decay, each in zip(_DECAYS, ours, strict=True):
        found = {f"plain, {d}": plain[x, d] for x, d in plain if x == decay}
        found["ours"] = torch.cat([x.flatten() for x in each.fp32_state_dict(model).values()])
        exact = plain[decay, torch.float64]
        for name, average in found.items():
            torch.nn.utils.vector_to_parameters(average.float(), wide.parameters())
            error = (average - exact).norm() / (exact - start).norm()
            rows.append((name, str(decay), str(seed), f"{error:.1e}", f"{wide(held_out):.4f}"))
    return rows


def run(options: argparse.Namespace) -> Iterator[Result]:
    with ProcessPoolExecutor(options.threads, multiprocessing.get_context("spawn")) as pool:
        for name, modes in COMPARISONS.items():
            if options.only in (title := f"Held-out loss after {STEPS:,} steps: {name}"):
                header = "", "lr", "mean", "each seed", "the first seed at each rate"
                rows = [_row(pool, *each) for each in modes.items()]
                yield Result(title, {}, notes=[format_table([header, *rows])])
        if options.only in (title := f"The average of the weights after {STEPS:,} steps"):
            rows = sorted(row for each in pool.map(_averages, SEEDS) for row in each)
            table = format_table([("", "decay", "seed", "error", "held-out loss"), *rows])
            yield Result(title, {}, notes=[table])
