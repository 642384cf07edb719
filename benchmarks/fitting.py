"""Models that do not fit: the device's peak in each mode, and what a step in backward costs."""

import argparse
import functools
import importlib
import math
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchops_ds.optim import FusedAdafactor, FusedAdam

from .harness import Contender, Result, Seconds, compare, timed
from .peers import SEVEN_BYTES
from .workloads import GPT2, Shapes, parameters

Params = Sequence[torch.Tensor]

TOKENS = 256
_FIXED_BYTES = 64 << 20
_SEVEN_BYTES = functools.partial(FusedAdam, **SEVEN_BYTES)
_ADAFACTOR = functools.partial(FusedAdafactor, scale_parameter=False, relative_step=False)
_MODES: dict[str, tuple[Callable[..., Any], bool, float]] = {
    "a plain step": (_SEVEN_BYTES, False, 7.1),
    "the step inside backward": (_SEVEN_BYTES, True, 5.1),
    "cpu_offload": (functools.partial(_SEVEN_BYTES, cpu_offload=True), False, 4.1),
    "both": (functools.partial(_SEVEN_BYTES, cpu_offload=True), True, 2.0),
    "Adafactor inside backward": (_ADAFACTOR, True, 2.05),
    "the same with an 8-bit momentum": (
        functools.partial(_ADAFACTOR, beta1=0.9, state_dtype=torch.int8),
        True,
        3.05,
    ),
}
"""The optimizer, whether it steps inside backward, and the target's bytes for each parameter."""


def _finish(optimizer: Any, loss: torch.Tensor, inside: bool) -> None:
    if inside:
        with optimizer.step_in_backward():
            loss.backward()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _loss_without_activations(params: Params) -> torch.Tensor:
    return torch.stack([param.view(-1)[0] for param in params]).sum()


def _peak(shapes: Shapes, build: Callable[..., Any], inside: bool) -> int:
    device = torch.accelerator.current_accelerator()
    optimizer = build(
        params := [torch.ones(s).bfloat16().to(device).requires_grad_() for s in shapes]
    )
    _finish(optimizer, _loss_without_activations(params), inside)  # this one makes the state
    torch.accelerator.reset_peak_memory_stats()
    _finish(optimizer, _loss_without_activations(params), inside)
    return torch.accelerator.max_memory_allocated()


def _print_peaks() -> None:
    if not torch.accelerator.is_available():
        importlib.import_module("examples.toy_device")
    print(f"On {torch.accelerator.current_accelerator()}; the slope is from 6 layers to 12.")
    whole, half = GPT2, GPT2[: 2 + 6 * 12]
    counts = [sum(map(math.prod, shapes)) for shapes in (whole, half)]
    for name, (build, inside, target) in _MODES.items():
        peaks = [_peak(shapes, build, inside) for shapes in (whole, half)]
        slope = (peaks[0] - peaks[1]) / (counts[0] - counts[1])
        allowed = target * counts[0] + _FIXED_BYTES + 2 * max(map(math.prod, whole))
        verdict = "met" if peaks[0] <= allowed and round(slope, 2) <= target else "MISSED"
        print(
            f"{name}: {peaks[0] / 2**20:.0f} MiB of {allowed / 2**20:.0f} allowed; "
            f"{slope:.3f} bytes a parameter; target {target} {verdict}"
        )


def _gpt2_loss(params: Params) -> torch.Tensor:
    """In float32, which every CPU is fast in."""
    functional, (tokens, places, *rest) = torch.nn.functional, [p.float() for p in params]
    ids = torch.arange(TOKENS)
    x = tokens[ids] + places[ids]
    for first in range(0, len(rest) - 2, 12):
        g1, b1, qkv, b2, out, b3, g2, b4, up, b5, down, b6 = rest[first : first + 12]
        heads = torch.addmm(b2, functional.layer_norm(x, g1.shape, g1, b1), qkv)
        q, k, v = heads.view(1, TOKENS, 3, 12, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + torch.addmm(b3, mixed[0].transpose(0, 1).flatten(1), out)
        hidden = torch.addmm(b5, functional.layer_norm(x, g2.shape, g2, b4), up)
        x = x + torch.addmm(b6, functional.gelu(hidden), down)
    logits = functional.layer_norm(x, x.shape[1:], rest[-2], rest[-1]) @ tokens.T
    return functional.cross_entropy(logits, ids)


def _pass(
    shapes: Shapes, loss_of: Callable[[Params], torch.Tensor], inside: bool, **options: Any
) -> Contender:
    params = parameters(shapes, torch.bfloat16)
    optimizer = FusedAdam(params, 1e-6, **SEVEN_BYTES, **options)
    optimizer.zero_grad()

    def run() -> Seconds:
        loss = loss_of(params)
        return timed(lambda: _finish(optimizer, loss, inside))

    return run


def _cost_of_a_tensor(title: str, rounds: int) -> Result:
    count, target = 2000, 15

    def way(inside: bool = False, **options: Any) -> Contender:
        return _pass([(8, 96)] * count, _loss_without_activations, inside, **options)

    ways = {"plain": way(), "step inside": way(True), "cpu_offload": way(cpu_offload=True)}
    ways["offload_gradients"] = way(cpu_offload=True, offload_gradients=True)
    result = compare(title, ways, rounds)
    pairs = [("step inside", "plain"), ("offload_gradients", "cpu_offload")]
    for mode, base in [*pairs, ("offload_gradients", "plain")]:
        more = (result.median(mode) - result.median(base)) / count * 1e6
        verdict = "met" if more <= target else "MISSED"
        result.notes.append(f"{mode}: {more:.1f} µs more than {base}; target {target} {verdict}")
    return result


def run(options: argparse.Namespace) -> Iterator[Result]:
    if options.only in (title := f"Backward and step in 7 bytes, GPT-2, {TOKENS} tokens"):
        ways = {
            "step inside": _pass(GPT2, _gpt2_loss, True),
            "apart": _pass(GPT2, _gpt2_loss, False),
        }
        yield compare(title, ways, options.rounds, {"apart": 1 / 1.05})
        del ways
    if options.only in (title := "Backward and step in 7 bytes, tensors of 8 x 96"):
        ways = {
            f"{way}, {count:,}": _pass([(8, 96)] * count, _loss_without_activations, way != "apart")
            for way, count in [("step inside", 10_000), ("step inside", 1000), ("apart", 10_000)]
        }
        yield compare(title, ways, options.rounds, {"step inside, 1,000": 1 / 12})
    if options.only in (title := "The host's time for a tensor, of 2,000 of 8 x 96 in 7 bytes"):
        yield _cost_of_a_tensor(title, options.rounds)
    if options.only in (title := "The device's peak, GPT-2"):
        # A process cannot give the toy device back.
        notes = subprocess.check_output([sys.executable, "-m", __name__], text=True).splitlines()
        yield Result(title, {}, notes=notes)


if __name__ == "__main__":
    _print_peaks()
