"""Small training runs in every class and precision mode, through public names only."""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import bfloat16, float16, float32, float64
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from torchops_ds import optim, zenflow

# Every argument that a class takes by position, and none at its default.
_ADAM = (0.01, False, (0.8, 0.95), 1e-6, False, 0.1, False, False)
POSITIONAL = {
    "FusedAdam": _ADAM,
    "FusedLion": (0.01, (0.8, 0.95), 0.1, False),
    "FusedLamb": (0.01, False, (0.8, 0.95), 1e-6, True, 0.1, 2.0, 3.0, 0.5, False),
    "SwappedAdam": _ADAM,
    "AdamWorker": _ADAM,
}
CLASSES = list(POSITIONAL)

MODES = {
    "float32": (float32, {}),
    "float64": (float64, {}),
    "bfloat16": (bfloat16, {}),
    "float16": (float16, {}),
    "float32 state": (bfloat16, {"state_dtype": float32}),
    "bfloat16 state": (float32, {"state_dtype": bfloat16, "maximize": True}),
    "masters": (bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    "float16 masters": (float16, {"master_weights": True}),
    "stochastic": (bfloat16, {"stochastic_rounding": True}),
    "masters, stochastic state": (
        bfloat16,
        {"master_weights": True, "state_dtype": bfloat16, "stochastic_rounding": True},
    ),
    "loss scale": (float32, {"max_grad_norm": 1.0}),
    "positional": (float32, {}),
}
SHARDED = {"FusedAdam": "masters", "FusedLion": "stochastic", "FusedLamb": "float32"}

SHAPES = [(3, 13), (5,), ()]
BEFORE, AFTER = range(3), range(3, 6)


def values(shape, seed, dtype):
    """Integer arithmetic, which gives the same on every machine and release of torch."""
    index = torch.arange(torch.Size(shape).numel()).view(shape) + 101 * seed
    return ((index * index * 7919 + index * 104729) % 2003 - 1001).div(512).to(dtype)


def fresh_weights(mode):
    return [values(shape, number, MODES[mode][0]) for number, shape in enumerate(SHAPES)]


@contextlib.contextmanager
def opened(name, params, mode, folder):
    """The optimizer of that class and mode; with no mode, one of default options."""
    groups = [{"params": params[:1], "weight_decay": 0.2}, {"params": params[1:], "lr": 0.03}]
    arguments = POSITIONAL[name] if mode == "positional" else ()
    options = MODES[mode][1] if mode else {}
    if name == "SwappedAdam":
        options = {**options, "swap_dir": folder, "buffer_bytes": 1 << 20}
    optimizer = getattr(optim, name, zenflow.AdamWorker)(groups, *arguments, **options)
    try:
        yield optimizer
    finally:
        getattr(optimizer, "close", lambda: None)()


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, mode, steps):
    """The second parameter misses a step, so that counts differ."""
    scale = 3000.0 if mode == "loss scale" else 1.0
    if mode == "loss scale":
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(scale), torch.tensor(0.0)
    for step in steps:
        for number, param in enumerate(params_of(optimizer)):
            grad = values(param.shape, 10 * step + number + 5, param.dtype) * scale
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = None if (step, number) == (1, 1) else grad
        optimizer.step()
        getattr(optimizer, "wait", lambda: None)()


def outcome(optimizer):
    """Whole copies of the weights and the state, and the groups as a checkpoint has them."""

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    saved = optimizer.state_dict()
    states = {
        key: {name: whole(value) for name, value in state.items()}
        for key, state in saved["state"].items()
    }
    weights = [whole(param) for param in params_of(optimizer)]
    return {"weights": weights, "optimizer": {**saved, "state": states}}


def model_of(mode, sharded):
    """FSDP2 takes no 0-dim parameter."""
    model = torch.nn.Module()
    for number, weight in enumerate(fresh_weights(mode)[:2]):
        model.register_parameter(f"weight{number}", torch.nn.Parameter(weight))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def _distributed_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_sharded(name, folder):
    """Returns the outcomes when it was saved, and some steps later."""
    model = model_of(SHARDED[name], sharded=True)
    with opened(name, list(model.parameters()), SHARDED[name], None) as optimizer:
        train(optimizer, SHARDED[name], BEFORE)
        # The checkpoint keeps the name of its folder, which should not be this machine's.
        os.chdir(folder)
        dcp.save(_distributed_state(model, optimizer), checkpoint_id=name)
        saved = outcome(optimizer)
        train(optimizer, SHARDED[name], AFTER)
        return {"saved": saved, "after": outcome(optimizer)}


def resume_sharded(name, folder, sharded):
    model = model_of(SHARDED[name], sharded)
    with opened(name, list(model.parameters()), SHARDED[name], None) as optimizer:
        state = _distributed_state(model, optimizer)
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        saved = outcome(optimizer)
        train(optimizer, SHARDED[name], AFTER)
        return {"saved": saved, "after": outcome(optimizer)}


def swapped_tensors():
    """What the swap file holds, by offset. The second is not contiguous."""
    return {0: values((7,), 1, float32), 41: values((3, 5), 2, bfloat16).T}
