"""`torch.toy`: what torch asks of a device's Python module."""

import contextlib
from typing import Any

import torch

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 2


def device(chosen: torch.device | int) -> Any:
    return torch.accelerator.device_index(chosen if isinstance(chosen, int) else chosen.index)


def stream(chosen: torch.Stream | None) -> Any:
    """A context for that stream. Each is a new object, so that they can be nested."""
    if chosen is None:
        return contextlib.nullcontext()
    return torch.Stream(chosen.stream_id, chosen.device_index, chosen.device_type)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed_all(seed: int) -> None:
    """Random numbers come from the CPU's generator."""


def _is_in_bad_fork() -> bool:
    return False


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    torch.set_rng_state(state)


def synchronize(device: object = None) -> None:
    torch.accelerator.synchronize()
