"""`torch.toy`: what torch asks of a device's Python module."""

import torch


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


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
