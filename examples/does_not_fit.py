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

from torchops_ds.optim import FusedAdam

MIB = 1 << 20
MODES: dict[str, tuple[bool, dict[str, Any]]] = {
    "a plain step": (False, {}),
    "step in backward": (True, {}),
    "cpu_offload": (False, {"cpu_offload": True}),
    "both": (True, {"cpu_offload": True}),
}


def train(options: argparse.Namespace, in_backward: bool, store: dict[str, Any]) -> str:
    torch.manual_seed(0)
    model, encode = load_model(options.model)
    corpus = Corpus(encode(built_in_text()), torch.device("cpu"))
    pretrained, device = model.state_dict(), torch.accelerator.current_accelerator()
    model.to(device, torch.bfloat16)
    lr = 2e-3 if options.model == "tiny" else 1e-4
    precision: dict[str, Any] = {"state_dtype": torch.int8, "extra_weight_bits": 8}
    with FusedAdam(model.parameters(), lr, **precision, **store) as optimizer:
        optimizer.set_master_weights(model, pretrained)
        with torch.no_grad():
            before = loss_of(model, (probe := corpus.batch().to(device))).item()
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(options.steps):
            loss = loss_of(model, corpus.batch()[:1].to(device))
            if in_backward:
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        peak = torch.accelerator.max_memory_allocated()
    with torch.no_grad():
        after = loss_of(model, probe).item()
    share = peak / sum(param.numel() for param in model.parameters())
    return (
        f"{peak / MIB:7.1f} MiB, {share:5.2f} bytes a parameter; loss {before:.3f} to {after:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or 'tiny'")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--swap-dir", type=Path, metavar="DIR")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        importlib.import_module("toy_device")
    modes = dict(MODES)
    if options.swap_dir:
        modes["both, and a file"] = (True, {"cpu_offload": True, "swap_dir": options.swap_dir})
    print(f"The peak on {torch.accelerator.current_accelerator()}, with the activations:")
    for name, mode in modes.items():
        gc.collect()  # the last mode's model
        try:
            print(f"{name:17}{train(options, *mode)}", flush=True)
        except OSError as error:
            parser.error(f"{error}\nWith no network, try --model tiny.")


if __name__ == "__main__":
    main()
