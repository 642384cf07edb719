"""Train a small byte-level language model under FSDP2, on the CPU with gloo.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run --steps 30
    torchrun --standalone --nproc-per-node 1 examples/fsdp2.py --checkpoint run --steps 60

The second command resumes the first one's run, on another number of ranks.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion

OPTIMIZERS = {"adam": (FusedAdam, 3e-3), "lion": (FusedLion, 1e-3), "lamb": (FusedLamb, 0.2)}
CONTEXT, BATCH = 8, 240
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()


def make_model() -> nn.Module:
    """Guesses a byte from those before it."""
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Flatten(), nn.Linear(CONTEXT * 16, 128), nn.GELU())
    model = nn.Sequential(nn.Embedding(256, 16), hidden, nn.Linear(128, 256))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (hidden, model):
        fully_shard(module, mesh=mesh)
    return model


def own_windows(step: int) -> torch.Tensor:
    """This rank's part of a batch that does not depend on the number of ranks."""
    windows = TEXT.unfold(0, CONTEXT + 1, 1)
    rows = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
    return windows[rows.tensor_split(dist.get_world_size())[dist.get_rank()]]


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    state = training_state(model, optimizer, 0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def train(arguments: argparse.Namespace) -> None:
    model = make_model()
    kind, lr = OPTIMIZERS[arguments.optimizer]
    # After fully_shard. The optimizer clips by the norm over all ranks.
    optimizer = kind(model.parameters(), lr=lr, max_grad_norm=1.0)

    folder, step = arguments.checkpoint, 0
    if folder and (folder / ".metadata").exists():
        step = resume(model, optimizer, folder)
    while step < arguments.steps:
        step += 1
        windows = own_windows(step)
        loss = nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step in (1, arguments.steps):
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean:.4f}, gradient norm {optimizer.last_grad_norm:.4f}")
    if folder:
        dcp.save(training_state(model, optimizer, step), checkpoint_id=folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun; see --help")
    dist.init_process_group("gloo")
    try:
        train(arguments)
    finally:
        dist.destroy_process_group()
    # Gloo's threads outlive that once a mesh has been used. One that frees its last tensors while
    # Python shuts down aborts the process, so leave without the shutdown.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
