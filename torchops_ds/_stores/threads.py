"""Gives the host's work its share of the cores under torchrun, which gives a rank one thread."""

import contextlib
import os
from collections.abc import Iterator

import torch


def _share_of_cores() -> int:
    """1 unless the launcher's default is in force. Any other count is the user's choice."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if os.environ.get("OMP_NUM_THREADS") != "1" or not ranks.isdecimal():
        return 1
    return len(os.sched_getaffinity(0)) // max(int(ranks), 1)


@contextlib.contextmanager
def host_threads() -> Iterator[None]:
    if (share := _share_of_cores()) <= 1 or torch.get_num_threads() != 1:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(1)
