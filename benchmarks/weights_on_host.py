"""The peaks of the device and the host with `offload_weights`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from torchops_ds.integrations import offload_weights
from torchops_ds.optim import AdamW8bit, FusedAdafactor, FusedAdamW

from . import slopes
from .harness import Result
from .peers import MAX_GRAD_NORM, SEVEN_BYTES

TITLE = "Peaks with offload_weights"
_WIDTH, _HIDDEN, _RANK = 600, 1630, 8  # no powers of two, to which torch rounds pinned memory
_DEPTHS = (80, 160)


class _Way(NamedTuple):
    kind: Any
    options: dict[str, Any]
    host_target: float
    passes: int = 1
    is_inside_backward: bool = False
    has_adapters: bool = False


_WAYS = {
    "7 bytes, with accumulation and clipping": _Way(
        FusedAdamW, {**SEVEN_BYTES, "max_grad_norm": MAX_GRAD_NORM}, 7.3, passes=2
    ),
    "AdamW8bit inside backward": _Way(AdamW8bit, {}, 4.2, is_inside_backward=True),
    "Adafactor inside backward": _Way(FusedAdafactor, {}, 2.2, is_inside_backward=True),
    "LoRA": _Way(FusedAdamW, {}, 2.2, has_adapters=True),
}


def _linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


class Block(nn.Module):
    """A gated feed-forward block."""

    def __init__(self, width: int, hidden: int, has_adapters: bool = False) -> None:
        super().__init__()
        self.gate, self.up = _linear(width, hidden), _linear(width, hidden)
        self.down, self.norm = _linear(hidden, width), nn.LayerNorm(width, dtype=torch.bfloat16)
        self.requires_grad_(not has_adapters)
        adapter = [_linear(width, _RANK), _linear(_RANK, width)] if has_adapters else []
        self.adapter = nn.Sequential(*adapter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.adapter(self.norm(x))
        return x + self.down(self.gate(y).sigmoid() * self.up(y))


def _train(depth: int, way: _Way) -> None:
    device = slopes.use_some_device()
    blocks = (Block(_WIDTH, _HIDDEN, way.has_adapters) for _ in range(depth))
    model = offload_weights(nn.Sequential(*blocks))
    optimizer = way.kind(model.parameters(), **way.options)
    for batches in torch.randn(2, way.passes, 1, _WIDTH).to(device, torch.bfloat16):
        if way.is_inside_backward:
            with optimizer.step_in_backward():
                model(batches[0]).sum().backward()
        else:
            for batch in batches:
                model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    slopes.print_peaks(model)
    torch.distributed.destroy_process_group()


def run(options: argparse.Namespace) -> Iterator[Result]:
    if options.only not in TITLE:
        return
    notes = ["The slope is from {} blocks of 2.9M parameters to {}.".format(*_DEPTHS)]
    for name, way in _WAYS.items():
        notes += slopes.notes(__name__, _DEPTHS, name, {"device": 0.05, "host": way.host_target})
    yield Result(TITLE, {}, notes=notes)


if __name__ == "__main__":
    _train(int(sys.argv[1]), _WAYS[sys.argv[2]])
