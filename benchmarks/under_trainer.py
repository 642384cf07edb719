"""The peaks of the device and the host under the Trainer, with accumulation and clipping."""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from torchops_ds.integrations import use_in_trainer
from torchops_ds.optim import FusedAdamW

from .harness import Result
from .memory import peak_of_process
from .peers import SEVEN_BYTES
from .workloads import GPT2, Shapes

TITLE = "Peaks under the Trainer in 7 bytes, with 4 accumulation steps and clipping"
_TARGETS = {"device": 2.1, "host": 7.1}


class _WithoutActivations(torch.nn.Module):
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        super().__init__()
        weights = (torch.ones(shape, dtype=torch.bfloat16).to(device) for shape in shapes)
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.stack([param.view(-1)[0] for param in self.weights]).float().sum()}


def _shapes(layers: int) -> Shapes:
    return [*GPT2[:2], *list(GPT2[2:14]) * layers]


def _print_peaks(layers: int, offload_gradients: bool) -> None:
    """Runs in a process of its own, as the peak of a process never falls."""
    import transformers

    if is_simulated := not torch.accelerator.is_available():
        importlib.import_module("examples.toy_device")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "toy"
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=4,
            max_grad_norm=1.0,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        model = _WithoutActivations(_shapes(layers), arguments.device)
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"labels": 0}] * 8)
        options = {**SEVEN_BYTES, "cpu_offload": True, "offload_gradients": offload_gradients}
        use_in_trainer(trainer, FusedAdamW, **options)
        trainer.train()
    device = torch.accelerator.max_memory_allocated()
    process = peak_of_process()
    # The toy device's memory is the process's too.
    print(json.dumps({"device": device, "host": process - device * is_simulated}))


def _peaks(layers: int, offload_gradients: bool) -> dict[str, int]:
    command = [sys.executable, "-m", __name__, str(layers), str(int(offload_gradients))]
    # So that malloc gives freed tensors back, and the peak counts only what is in use.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def run(options: argparse.Namespace) -> Iterator[Result]:
    if options.only not in TITLE:
        return
    few, many, notes = 24, 48, []  # with fewer layers the fixed buffers are not yet full
    added = sum(map(math.prod, _shapes(many))) - sum(map(math.prod, _shapes(few)))
    for name, offload_gradients in {"cpu_offload": False, "offload_gradients": True}.items():
        small, large = _peaks(few, offload_gradients), _peaks(many, offload_gradients)
        for place, target in _TARGETS.items():
            slope = (large[place] - small[place]) / added
            verdict = f"; target {target} {'met' if slope <= target else 'MISSED'}"
            notes.append(
                f"{name}, {place}: {slope:.3f} bytes a parameter{verdict * offload_gradients}"
            )
    yield Result(TITLE, {}, notes=[f"The slope is from {few} GPT-2 layers to {many}.", *notes])


if __name__ == "__main__":
    _print_peaks(int(sys.argv[1]), bool(int(sys.argv[2])))
