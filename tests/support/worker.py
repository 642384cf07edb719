"""A process that runs test functions, for what changes a whole process: a device, a rank."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

TIMEOUT_SECONDS = 300

# Workers are forked from one process that has paid for these imports, and has not seen torchops_ds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.utils.cpp_extension",
    ]
)


def _call(request):
    # Plain pickles: multiprocessing's own would put each tensor in shared memory.
    function, arguments, options = pickle.loads(request)
    with _usual_products():
        return pickle.dumps(function(*arguments, **options))


def _usual_products():
    if "torchops_ds" not in sys.modules:  # some tests are about its first import
        return contextlib.nullcontext()
    from . import products

    return products.products_in(products.DEFAULT)


class Worker(contextlib.AbstractContextManager):
    def __init__(self):
        self._executor = ProcessPoolExecutor(1, _context)
        self._pid = self._executor.submit(os.getpid).result()
        self._futures = []

    def start(self, function, *arguments, **options):
        """A future, for `finish`."""
        future = self._executor.submit(_call, pickle.dumps((function, arguments, options)))
        self._futures.append(future)
        return future

    @staticmethod
    def finish(future):
        return pickle.loads(future.result(TIMEOUT_SECONDS))

    def run(self, function, *arguments, **options):
        """What `function` returns or raises. BrokenProcessPool means that it crashed."""
        return self.finish(self.start(function, *arguments, **options))

    def __exit__(self, *error):
        if not all(future.done() for future in self._futures):
            os.kill(self._pid, signal.SIGKILL)
        self._executor.shutdown()
