"""Fine-tune under the Hugging Face Trainer, in 2 bytes a parameter on the device.

    python examples/hf_trainer.py --output run
    python examples/hf_trainer.py --output run --resume run/checkpoint-20

The Trainer accumulates and clips as ever. It runs on a GPU, or else on the toy device of
docs/devices.md. For comparison it then trains the model in float32 with torch's AdamW.
`--model tiny` needs no network.
"""

import argparse
import importlib
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from language_model import Corpus, built_in_text, load_model

from torchops_ds.integrations import use_in_trainer
from torchops_ds.optim import FusedAdamW

OPTIONS: dict[str, Any] = {"state_dtype": torch.int8, "extra_weight_bits": 8}
OPTIONS.update(cpu_offload=True, offload_gradients=True)


def make_trainer(options: argparse.Namespace, dtype: torch.dtype) -> tuple[Any, Corpus]:
    transformers.set_seed(0)
    model, encode = load_model(options.model)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # so that the two runs differ in nothing else
            module.p = 0
    arguments = transformers.TrainingArguments(
        options.output / ("" if dtype == torch.bfloat16 else "float32"),
        learning_rate=options.lr or (3e-3 if options.model == "tiny" else 5e-5),
        max_steps=options.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_grad_norm=1.0,
        optim="adamw_torch",
        save_strategy="steps" if dtype == torch.bfloat16 else "no",
        save_steps=20,
        logging_steps=10,
        dataloader_pin_memory=False,
    )
    corpus = Corpus(encode(built_in_text()), torch.device("cpu"))
    rows = [{"input_ids": row, "labels": row} for row in corpus.training_rows[:, :-1]]
    return transformers.Trainer(model.to(dtype), arguments, train_dataset=rows), corpus


def report(name: str, trainer: Any, corpus: Corpus, resume: str | None = None) -> None:
    torch.accelerator.reset_peak_memory_stats()
    trainer.train(resume_from_checkpoint=resume)
    peak, count = torch.accelerator.max_memory_allocated(), trainer.model.num_parameters()
    loss = corpus.held_out_loss(trainer.model.cpu().float().eval())
    print(
        f"{name}: held-out loss {loss:.4f}; peak on {trainer.args.device.type} "
        f"{peak / 2**20:.1f} MiB, {peak / count:.2f} bytes a parameter with the activations"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or 'tiny'")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        importlib.import_module("toy_device")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "toy"

    trainer, corpus = make_trainer(options, torch.bfloat16)
    use_in_trainer(trainer, FusedAdamW, **OPTIONS)
    report("FusedAdamW", trainer, corpus, options.resume)
    del trainer
    report("torch's AdamW in float32", *make_trainer(options, torch.float32))


if __name__ == "__main__":
    main()
