"""Fine-tunes a language model in each way of saving memory, and prints the device's measured peak.

python examples/does_not_fit.py                        # on a GPU, or else on the toy device
python examples/does_not_fit.py --model tiny           # no download
python examples/does_not_fit.py --swap-dir /mnt/nvme   # and with the state in a file there
"""

import argparse
import gc
import importlib
from pathlib import Path
from typing import Any

import torch
from language_model import Corpus, built_in_text, load_model, loss_of

from torchops_ds.integrations import offload_weights
from torchops_ds.optim import FusedAdamW

MIB = 1 << 20
SEVEN_BYTES: dict[str, Any] = {"state_dtype": torch.int8, "extra_weight_bits": 8}


def train(options: argparse.Namespace, name: str, weights_on_host: bool, **store: Any) -> None:
    gc.collect()  # the last way's model
    torch.manual_seed(0)
    model, encode = load_model(options.model)
    corpus = Corpus(encode(built_in_text()), torch.device("cpu"))
    pretrained, device = model.state_dict(), torch.accelerator.current_accelerator()
    torch.accelerator.reset_peak_memory_stats()
    model = offload_weights(model.bfloat16()) if weights_on_host else model.bfloat16().to(device)
    lr = 2e-3 if options.model == "tiny" else 1e-4

    @torch.no_grad()
    def evaluate() -> float:
        return sum(loss_of(model, row[None].to(device)).item() for row in probe) / len(probe)

    with FusedAdamW(model.parameters(), lr, max_grad_norm=1.0, **SEVEN_BYTES, **store) as optimizer:
        optimizer.set_master_weights(model, pretrained)
        probe = corpus.batch()
        before = evaluate()
        for _ in range(options.steps):
            loss_of(model, corpus.batch()[:1].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    after, peak = evaluate(), torch.accelerator.max_memory_allocated()
    share = peak / sum(param.nbytes for param in model.parameters())
    print(
        f"{name:18}{peak / MIB:7.1f} MiB, {share:4.2f} times the weights;",
        f"loss {before:.3f} to {after:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or 'tiny'")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--swap-dir", type=Path, metavar="DIR")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        importlib.import_module("toy_device")
    print(f"The peak on {torch.accelerator.current_accelerator()}, with the activations:")
    try:
        train(options, "7 bytes", False)
        train(options, "cpu_offload", False, cpu_offload=True)
        train(options, "offload_gradients", False, cpu_offload=True, offload_gradients=True)
        train(options, "offload_weights", True)
        if options.swap_dir:
            train(options, "and a file", True, swap_dir=options.swap_dir)
    except OSError as error:
        parser.error(f"{error}\nWith no network, try --model tiny.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
