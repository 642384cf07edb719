"""`python -m tests.release.record FOLDER` pins the torchops_ds that Python finds, in a new folder.

Run it on the commit that is released. Never run it again for an older folder.
"""

import contextlib
import copy
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.distributed.ranks import Ranks
from torchops_ds.optim import FusedMuon
from torchops_ds.swap import Queue

from . import models, runs, surface

PICKLED = ["float32", "bfloat16", "masters", "seven bytes"]


def _run(name, mode):
    params = [torch.nn.Parameter(weight) for weight in runs.fresh_weights(mode)]
    with tempfile.TemporaryDirectory() as swap, runs.opened(name, params, mode, swap) as optimizer:
        runs.train(optimizer, mode, runs.BEFORE)
        saved = runs.outcome(optimizer)
        runs.train(optimizer, mode, runs.AFTER)
        return {"saved": saved, "after": runs.outcome(optimizer)}


def _pickled(name, mode):
    """The whole optimizer, where `_run` saves its checkpoint. It names its folder."""
    params = [torch.nn.Parameter(weight) for weight in runs.fresh_weights(mode)]
    with runs.opened(name, params, mode, tempfile.gettempdir()) as optimizer:
        runs.train(optimizer, mode, runs.BEFORE)
        return torch.frombuffer(bytearray(pickle.dumps(optimizer)), dtype=torch.uint8)


def _model_under_muon(name, folder):
    """Its groups are those that the release has read from its modules."""
    model = models.build(name)
    optimizer = FusedMuon(model, **models.OPTIONS)
    runs.train(optimizer, "float32", runs.BEFORE)
    if name in models.DISTRIBUTED:
        os.chdir(folder)  # the checkpoint keeps the name of its folder
        dcp.save(runs.distributed_state(model, optimizer), checkpoint_id=f"muon_on_{name}")
    saved = {"model": copy.deepcopy(model.state_dict()), "saved": runs.outcome(optimizer)}
    runs.train(optimizer, "float32", runs.AFTER)
    return {**saved, "after": runs.outcome(optimizer)}


def main(folder):
    folder.mkdir()
    described = surface.describe()
    rows = ",\n".join(
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in described.pop("names").items()
    )
    rest = json.dumps(described, indent=0).removeprefix("{")
    (folder / "surface.json").write_text(f'{{"names": {{\n{rows}\n}},{rest}\n')
    for name in runs.CLASSES:
        torch.save({mode: _run(name, mode) for mode in runs.modes_of(name)}, folder / f"{name}.pt")
    pickles = {(name, mode): _pickled(name, mode) for name in runs.CLASSES for mode in PICKLED}
    torch.save(pickles, folder / "pickles.pt")
    on_models = {name: _model_under_muon(name, folder) for name in models.NAMES}
    torch.save(on_models, folder / "muon_on_models.pt")
    (sharded := folder / "two_ranks").mkdir()
    with contextlib.closing(Ranks(2)) as ranks:
        outcomes = {name: ranks.run(runs.save_sharded, name, sharded)[0] for name in runs.SHARDED}
    torch.save(outcomes, sharded / "outcomes.pt")
    with Queue() as queue:
        for offset, tensor in runs.swapped_tensors().items():
            torch.ops.deepspeed.swap_out(queue.token, tensor, str(folder / "swap.bin"), offset)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
