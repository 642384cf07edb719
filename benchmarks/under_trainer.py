"""The peaks of the device and the host under the Trainer, with accumulation and clipping."""

import argparse
import sys
import tempfile
from collections.abc import Iterator

import torch

from torchops_ds.integrations import use_in_trainer
from torchops_ds.optim import FusedAdamW

from . import slopes
from .harness import Result
from .peers import SEVEN_BYTES
from .workloads import GPT2, Shapes

TITLE = "Peaks under the Trainer in 7 bytes, with 4 accumulation steps and clipping"
_TARGETS = {"device": 2.1, "host": 7.1}
_DEPTHS = (24, 48)  # with fewer layers the fixed buffers are not yet full


class _WithoutActivations(torch.nn.Module):
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        super().__init__()
        weights = (torch.ones(shape, dtype=torch.bfloat16).to(device) for shape in shapes)
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.stack([param.view(-1)[0] for param in self.weights]).float().sum()}


def _shapes(layers: int) -> Shapes:
    return [*GPT2[:2], *list(GPT2[2:14]) * layers]


def _train(layers: int, way: str) -> None:
    import transformers

    slopes.use_some_device()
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
        options = {**SEVEN_BYTES, "cpu_offload": True, way: True}
        use_in_trainer(trainer, FusedAdamW, **options)
        trainer.train()
    slopes.print_peaks(model)


def run(options: argparse.Namespace) -> Iterator[Result]:
    if options.only not in TITLE:
        return
    notes = ["The slope is from {} GPT-2 layers to {}.".format(*_DEPTHS)]
    notes += slopes.notes(__name__, _DEPTHS, "cpu_offload", {})
    notes += slopes.notes(__name__, _DEPTHS, "offload_gradients", _TARGETS)
    yield Result(TITLE, {}, notes=notes)


if __name__ == "__main__":
    _train(int(sys.argv[1]), sys.argv[2])
