"""Processes that form a group on loopback and then run any number of test functions."""

import contextlib
import datetime
import importlib
import os
import tempfile
from concurrent.futures import as_completed

import torch
import torch.distributed as dist

from tests.support.worker import TIMEOUT_SECONDS, Worker

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def _join(rank, size, folder, backend):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if backend == "toyccl":
        importlib.import_module("examples.toy_device")
        torch.accelerator.set_device_index(rank)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class Ranks:
    def __init__(self, size, backend="gloo"):
        self.size, self._backend = size, backend
        self._workers = []
        self._resources = contextlib.ExitStack()

    def run(self, function, *arguments, **options):
        """What `function` returns on each rank. Raises the first exception of any."""
        if not self._workers:
            self._start()
        return self._finish([w.start(function, *arguments, **options) for w in self._workers])

    def close(self):
        self._workers = []
        self._resources.close()

    def _start(self):
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        self._workers = [self._resources.enter_context(Worker()) for _ in range(self.size)]
        ranks = enumerate(self._workers)
        self._finish(
            [each.start(_join, rank, self.size, folder, self._backend) for rank, each in ranks]
        )

    def _finish(self, futures):
        try:
            for future in as_completed(futures, TIMEOUT_SECONDS):
                future.result()
        except BaseException:
            self.close()  # the others may be waiting for the rank that failed
            raise
        return [Worker.finish(future) for future in futures]
