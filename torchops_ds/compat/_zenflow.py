"""The ZenFlow functions of `cpu_adam`. See Note [Control block] in csrc/ops/zenflow/control.h."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from .. import _C
from .._call import describe
from .._checks import refuse
from ._calls import Number, Registry, adamw_modes

Named = tuple[str, torch.Tensor]


@dataclass
class _Group:
    slots: list[list[Named]]
    """For each slot, the parameter, the gradient and the two moments."""
    stale: Named | None

    def checked(self, op: str, slot: int, suffix: str = "") -> _C.DescribedCall:
        """With the tensors' present addresses. The op `lamb` has a place for each of them."""
        param, grad, *moments = self.slots[slot]
        named = [param, self.stale or ("stale", torch.empty(0, device="cpu")), *moments, grad]
        for name, tensor in named:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                refuse(op, name, "a dense CPU tensor", f"{tensor.layout} on {tensor.device}")
        labels = [op, *(name + suffix for name, _ in named)]
        return _C.DescribedCall("lamb", [describe(tensor) for _, tensor in named], labels)


@dataclass
class _Worker:
    threads: _C.ZenFlowThreads
    adamw_mode: bool
    groups: list[_Group] = field(default_factory=list)


_workers: Registry[_Worker] = Registry("handle", "zenflow_adam_create")
_handles = itertools.count()


def zenflow_adam_create(optimizer_id: int, cores: Iterable[int]) -> int:
    """Start one thread pinned to each core, and return a handle."""
    op = "zenflow_adam_create"
    adamw_mode = adamw_modes.get(op, optimizer_id)
    worker = _Worker(_C.ZenFlowThreads(op, list(cores)), adamw_mode)
    handle = next(_handles)
    _workers.entries[handle] = worker
    return handle


def zenflow_adam_register_group(
    handle: int,
    param: torch.Tensor,
    grad0: torch.Tensor,
    grad1: torch.Tensor,
    exp_avg0: torch.Tensor,
    exp_avg1: torch.Tensor,
    exp_avg_sq0: torch.Tensor,
    exp_avg_sq1: torch.Tensor,
    stale: torch.Tensor | None,
) -> None:
    """Add a tensor to update. `stale`, unless None or empty, receives its new values."""
    op = "zenflow_adam_register_group"
    worker = _workers.get(op, handle)
    slots = [
        [("param", param), (f"grad{slot}", g), (f"exp_avg{slot}", m), (f"exp_avg_sq{slot}", v)]
        for slot, (g, m, v) in enumerate(
            [(grad0, exp_avg0, exp_avg_sq0), (grad1, exp_avg1, exp_avg_sq1)]
        )
    ]
    group = _Group(slots, None if stale is None or stale.numel() == 0 else ("stale", stale))
    for slot in (0, 1):
        group.checked(op, slot)
    worker.groups.append(group)


def zenflow_adam_run_worker(handle: int, address: int) -> None:
    """Run updates until `zenflow_adam_ctrl_exit`, or until the trainer dies."""
    op = "zenflow_adam_run_worker"
    worker = _workers.get(op, handle)
    # Addresses are taken only now, as share_memory_ moves a tensor. The aliases keep them valid.
    groups = [
        _Group(
            [[(name, tensor.detach()) for name, tensor in slot] for slot in group.slots],
            group.stale and (group.stale[0], group.stale[1].detach()),
        )
        for group in worker.groups
    ]
    try:
        slots = [
            [(g.checked(op, slot, f"[{i}]"), 0) for i, g in enumerate(groups)] for slot in (0, 1)
        ]
    except ValueError as error:
        _C.zenflow_fail(op, address, str(error))
        raise
    _C.zenflow_serve(op, address, worker.threads, slots, {"adam_w_mode": worker.adamw_mode})


def zenflow_adam_destroy(handle: int) -> None:
    """A `zenflow_adam_run_worker` in another thread keeps what it needs until it returns."""
    _workers.get("zenflow_adam_destroy", handle)
    del _workers.entries[handle]


def zenflow_adam_ctrl_size() -> int:
    return _C.zenflow_control_size()


def zenflow_adam_ctrl_init(address: int, n_groups: int) -> None:
    """Set up the control block at `address`, with this process as its trainer."""
    _C.zenflow_initialize("zenflow_adam_ctrl_init", address, n_groups)


def zenflow_adam_submit(
    address: int,
    slot: int,
    step: Number,
    lrs: Sequence[Number],
    beta1s: Sequence[Number],
    beta2s: Sequence[Number],
    epss: Sequence[Number],
    weight_decays: Sequence[Number],
    bias_corrections: Sequence[Number],
) -> None:
    """Queue an update of every group with the gradients and moments of `slot`."""
    _C.zenflow_submit_lists(
        address, slot, step, lrs, beta1s, beta2s, epss, weight_decays, bias_corrections
    )


def zenflow_adam_wait(address: int, timeout_s: float) -> bool:
    """Collect one completion, or return False. Raises if the worker has failed or died."""
    return _C.zenflow_wait("zenflow_adam_wait", address, timeout_s)


def zenflow_adam_ctrl_exit(address: int) -> None:
    """Make the worker return once it has finished what is queued."""
    _C.zenflow_request_exit("zenflow_adam_ctrl_exit", address)
