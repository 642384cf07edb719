"""Trains a small model in 7 bytes on a device, in each way, and compares with the CPU's run."""

import contextlib
import sys

import torch
from torch import nn

from torchops_ds.optim import FusedAdamW

WAYS = {
    "plain": {"max_grad_norm": 1.0},
    "offloaded": {"max_grad_norm": 1.0, "cpu_offload": True, "offload_gradients": True},
    "inside backward": {},
}


def train(device, way):
    """The loss over the first and the last ten steps."""
    torch.manual_seed(0)
    model = nn.ParameterList(
        torch.randn(shape) / 16 for shape in [(97, 256), (256, 256), (97, 256)]
    )
    model, losses = model.to(device, torch.bfloat16), []
    options = {"state_dtype": torch.int8, "extra_weight_bits": 8, **WAYS[way]}
    with FusedAdamW(model.parameters(), 2e-3, buffer_bytes=1 << 18, **options) as optimizer:
        for tokens, noise in zip(torch.randint(97, (60, 512)), torch.randint(4, (60, 512))):  # noqa: B905
            table, hidden, head = (weight.float() for weight in model)
            logits = (table[tokens.to(device)] @ hidden).tanh() @ head.T
            loss = nn.functional.cross_entropy(logits, ((3 * tokens + noise) % 97).to(device))
            is_inside = way == "inside backward"
            with optimizer.step_in_backward() if is_inside else contextlib.nullcontext():
                loss.backward()
            if not is_inside:
                optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item())
    return sum(losses[:10]) / 10, sum(losses[-10:]) / 10


def main(device):
    words, is_right = [], True
    for way in WAYS:
        (first, last), (_, expected) = (
            train(device, way),
            train("cpu", "plain" if way == "offloaded" else way),
        )
        words.append(f"{way} {last:.3f} (CPU {expected:.3f})")
        is_right &= abs(last - expected) < 0.01 and last < first / 2
        print(words[-1], "from", first)
    print("loss:", ", ".join(words))
    sys.exit(not is_right)


if __name__ == "__main__":
    main(sys.argv[1])
