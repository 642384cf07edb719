"""What our optimizers are timed against. Each function returns one step on its own tensors."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .harness import Contender

Params = Sequence[torch.nn.Parameter]

LR, BETAS, EPS, WEIGHT_DECAY = 1e-4, (0.9, 0.999), 1e-8, 0.01
MAX_GRAD_NORM = 1.0  # below the gradients' norm, so that ours clips in every step
SEVEN_BYTES: dict[str, Any] = {"state_dtype": torch.int8, "extra_weight_bits": 8}
_PIECE_BYTES = 1 << 18


@functools.cache
def _limit_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "limit.so"), Path(__file__).with_name("limit.cpp")
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def memory_limit(params: Params, states: int, dtype: torch.dtype | None = None) -> Contender:
    """Reads each gradient, and reads and writes each parameter and its states of `dtype`."""
    rows: list[list[Any]] = [
        [p.grad, p, *(torch.zeros_like(p, dtype=dtype) for _ in range(states))] for p in params
    ]
    pieces = [
        (
            [t.data_ptr() + at // p.itemsize * t.itemsize for t in row],
            min(_PIECE_BYTES, p.nbytes - at),
        )
        for p, row in zip(params, rows, strict=True)
        for at in range(0, p.nbytes, _PIECE_BYTES)
    ]
    addresses = torch.tensor([starts for starts, _ in pieces])
    sizes = torch.tensor([size for _, size in pieces])
    move_bytes = _limit_library().move_bytes

    def step(keep_alive: object = rows) -> None:
        pointers = [ctypes.c_void_p(table.data_ptr()) for table in (addresses, sizes)]
        move_bytes(*pointers, ctypes.c_int64(len(pieces)), states + 1, torch.get_num_threads())

    return step


def torch_fused_adamw(params: Params) -> Contender:
    return torch.optim.AdamW(params, LR, BETAS, EPS, WEIGHT_DECAY, fused=True).step


def clipped(params: Params, update: Contender) -> Contender:
    return lambda: (torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM, foreach=True), update())


def torch_clipped(params: Params) -> Contender:
    return clipped(params, torch_fused_adamw(params))


def torch_mastered(narrow: Params) -> Contender:
    """Torch's mixed-precision sequence."""
    masters = [torch.nn.Parameter(param.detach().float()) for param in narrow]
    narrow_grads: list[Any] = [param.grad for param in narrow]
    master_grads = [grad.float() for grad in narrow_grads]
    for master, grad in zip(masters, master_grads, strict=True):
        master.grad = grad
    update = torch_clipped(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(master_grads, narrow_grads)
        update()
        torch._foreach_copy_([*narrow], [*masters])

    return step


def bitsandbytes_adamw(params: Params) -> Contender:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(params, LR, BETAS, EPS, WEIGHT_DECAY).step


def torchao_adamw(params: Params, name: str = "AdamW8bit") -> Contender:
    import torchao.optim

    make = getattr(torchao.optim, name)
    step = make(params, LR, weight_decay=WEIGHT_DECAY, bf16_stochastic_round=True).step
    with torch._dynamo.config.patch(recompile_limit=32):
        step()
    return step


def deepspeed_cpu_adam(params: Params) -> Contender:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    wide = params[0].dtype == torch.float32
    return DeepSpeedCPUAdam(params, LR, weight_decay=WEIGHT_DECAY, fp32_optimizer_states=wide).step


def deepspeed_cpu_lion(params: Params) -> Contender:
    from deepspeed.ops.lion import DeepSpeedCPULion

    return DeepSpeedCPULion(params, LR, weight_decay=WEIGHT_DECAY).step


def _lamb(
    p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor, step_size: torch.Tensor
) -> None:
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    u = m / (v.sqrt() + EPS) + WEIGHT_DECAY * p
    p_norm, u_norm = p.norm(), u.norm()
    ratio = torch.where((p_norm > 0) & (u_norm > 0), (p_norm / u_norm).clamp(0.01, 10.0), 1.0)
    p.sub_(step_size * ratio * u)


def compiled_lamb(params: Params) -> Contender:
    """Plain LAMB, compiled for each shape. One graph for a whole list takes many minutes."""
    torch.compiler.reset()
    update = torch.compile(_lamb, fullgraph=True, dynamic=False)
    rows = [(p.detach(), p.grad, torch.zeros_like(p), torch.zeros_like(p)) for p in params]
    count = 0

    def step() -> None:
        nonlocal count
        count += 1
        step_size = torch.tensor(LR * (1 - BETAS[1] ** count) ** 0.5 / (1 - BETAS[0] ** count))
        for row in rows:
            update(*row, step_size)  # type: ignore[arg-type]

    with torch._dynamo.config.patch(recompile_limit=32):
        step()
    return step
