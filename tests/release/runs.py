"""Small training runs in every class and precision mode, through public names only."""

import contextlib
import os
from typing import ClassVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import bfloat16, float16, float32, float64, int8
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from torchops_ds import optim, zenflow


class UsersRule(optim.ElementwiseOptimizer):
    """With a state of each kind, and a hyperparameter of each."""

    states: ClassVar = {"mean": optim.State(), "size": optim.State(never_negative=True)}
    hyperparameters: ClassVar = {"lr": 1e-3, "betas": (0.9, 0.5), "weight_decay": 0.0, "tag": "a"}

    @staticmethod
    def update(weight, grad, state, step, lr, betas, weight_decay, tag):
        mean = betas[0] * state["mean"] + (1 - betas[0]) * grad
        size = betas[1] * state["size"] + (1 - betas[1]) * grad.abs()
        movement = mean / (size + 1 / step) + weight_decay * weight
        return weight - lr * movement, {"mean": mean, "size": size}


# Every argument that a class takes by position, and none at its default.
_ADAM = (0.01, False, (0.8, 0.95), 1e-6, False, 0.1, False, False)
POSITIONAL = {
    "FusedAdam": _ADAM,
    "FusedLion": (0.01, (0.8, 0.95), 0.1, False),
    "FusedLamb": (0.01, False, (0.8, 0.95), 1e-6, True, 0.1, 2.0, 3.0, 0.5, False),
    "SwappedAdam": _ADAM,
    "AdamWorker": _ADAM,
    "FusedSGD": (0.01, 0.8, 0.3, 0.1),
    "FusedAdagrad": (0.01, 0.2, 0.1, 0.5, 1e-6),
    "FusedMuon": (0.01, 0.2, 0.8, False, (3.0, -4.0, 2.0), 1e-6, 4, "match_rms_adamw"),
    "FusedAdamW": (0.01, (0.8, 0.95), 1e-6, 0.1, True),
    "FusedAdafactor": (0.02, -0.7, (1e-9, 1e-2), 1.5, 0.1),
    "UsersRule": (0.01,),
}
CLASSES = list(POSITIONAL)

_VARIANTS = {"ns_coefficients": "polar_express", "normuon_beta": 0.8, "cautious_decay": True}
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
    "codes": (float32, {"state_dtype": int8}),
    "bfloat16, codes": (bfloat16, {"state_dtype": int8}),
    "masters, codes": (bfloat16, {"master_weights": True, "state_dtype": int8}),
    "seven bytes": (bfloat16, {"state_dtype": int8, "extra_weight_bits": 8}),
    "16 extra bits": (bfloat16, {"extra_weight_bits": 16}),
    "amsgrad": (float32, {"amsgrad": True}),
    "amsgrad, codes": (float32, {"amsgrad": True, "state_dtype": int8}),
    "nearest": (bfloat16, {"stochastic_rounding": False}),
    "momentum": (float32, {"beta1": 0.8, "scale_parameter": False, "relative_step": False}),
    "momentum, codes": (bfloat16, {"beta1": 0.8, "state_dtype": int8, "extra_weight_bits": 8}),
    "variants": (float32, _VARIANTS),
}
_ONLY_FOR = {"amsgrad": "FusedAdam", "momentum": "FusedAdafactor", "variants": "FusedMuon"}
SHARDED = {
    "FusedAdam": "masters",
    "FusedLion": "stochastic",
    "FusedLamb": "float32",
    "FusedAdam-7-bytes": "seven bytes",
    "FusedAdam-bfloat16": "bfloat16",
    "FusedSGD": "codes",
    "FusedAdagrad": "16 extra bits",
    "FusedMuon": "seven bytes",
    "FusedMuon-variants": "variants",
    "FusedAdafactor": "momentum",
    "FusedAdafactor-codes": "momentum, codes",
    "UsersRule": "seven bytes",
}
"""The mode of each distributed checkpoint, whose name starts with its class."""

BEFORE, AFTER = range(3), range(3, 6)


def values(shape, seed, dtype):
    """Integer arithmetic, which gives the same on every machine and release of torch."""
    index = torch.arange(torch.Size(shape).numel()).view(shape) + 101 * seed
    return ((index * index * 7919 + index * 104729) % 2003 - 1001).div(512).to(dtype)


def modes_of(name):
    return [mode for mode in MODES if _ONLY_FOR.get(mode.partition(",")[0], name) == name]


def fresh_weights(mode):
    """With 8-bit state the matrix has more than one block."""
    dtype, options = MODES[mode]
    shapes = [(3, 47 if options.get("state_dtype") == int8 else 13), (5,), ()]
    return [values(shape, number, dtype) for number, shape in enumerate(shapes)]


@contextlib.contextmanager
def opened(name, params, mode, folder):
    """The optimizer of that class and mode; with no mode, one of default options."""
    groups = [{"params": params[:1], "weight_decay": 0.2}, {"params": params[1:], "lr": 0.03}]
    arguments = POSITIONAL[name] if mode == "positional" else ()
    options = MODES[mode][1] if mode else {}
    if name == "SwappedAdam":
        options = {**options, "swap_dir": folder, "buffer_bytes": 1 << 20}
    if name == "FusedSGD" and not arguments:
        options = {**options, "momentum": 0.8}
    if name == "FusedMuon":
        groups[1]["use_muon"] = False
    if mode == "variants":
        groups[0].update(matrices="stacked", row_splits=(1, 2))
    kind = UsersRule if name == "UsersRule" else getattr(optim, name, zenflow.AdamWorker)
    optimizer = kind(groups, *arguments, **options)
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
        if not isinstance(tensor, DTensor):
            return tensor.detach().clone()
        travels = tensor.int() if tensor.dtype == torch.int16 else tensor  # gloo has no int16
        return travels.full_tensor().detach().to(tensor.dtype, copy=True)

    saved = optimizer.state_dict()
    states = {
        key: {name: whole(value) for name, value in state.items() if torch.is_tensor(value)}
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


def distributed_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _opened_for(name, model):
    return opened(name.partition("-")[0], list(model.parameters()), SHARDED[name], None)


def save_sharded(name, folder):
    """Returns the outcomes when it was saved, and some steps later."""
    model = model_of(SHARDED[name], sharded=True)
    with _opened_for(name, model) as optimizer:
        train(optimizer, SHARDED[name], BEFORE)
        # The checkpoint keeps the name of its folder, which should not be this machine's.
        os.chdir(folder)
        dcp.save(distributed_state(model, optimizer), checkpoint_id=name)
        saved = outcome(optimizer)
        train(optimizer, SHARDED[name], AFTER)
        return {"saved": saved, "after": outcome(optimizer)}


def load_distributed(model, optimizer, folder):
    state = distributed_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def resume_sharded(name, folder, sharded):
    model = model_of(SHARDED[name], sharded)
    with _opened_for(name, model) as optimizer:
        load_distributed(model, optimizer, folder / name)
        saved = outcome(optimizer)
        train(optimizer, SHARDED[name], AFTER)
        return {"saved": saved, "after": outcome(optimizer)}


def swapped_tensors():
    """What the swap file holds, by offset. The second is not contiguous."""
    return {0: values((7,), 1, float32), 41: values((3, 5), 2, bfloat16).T}


def convolution():
    """A kernel of three dimensions, and a vector."""
    model = torch.nn.Conv1d(2, 3, 2)
    model.load_state_dict(
        {"weight": values((3, 2, 2), 0, float32), "bias": values((3,), 1, float32)}
    )
    return model
