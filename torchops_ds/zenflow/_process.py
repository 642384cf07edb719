"""Starts the process of an AdamWorker, and is its main program."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Sequence

from .. import _C
from ._shared import SLOTS, SharedMemory, Specs

OWNER = "AdamWorker"

# Not multiprocessing, which would run the user's script again and is barred from daemons.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class WorkerProcess:
    """Returns at once: updates queue up while the process is starting."""

    def __init__(self, specs: Specs, cores: Sequence[int]) -> None:
        # Anonymous files need no room in /dev/shm, and leave nothing behind after a crash.
        with (
            open(_C.anonymous_file("adam_worker"), "r+b") as memory,
            open(_C.anonymous_file("adam_worker_arguments"), "r+b") as arguments,
        ):
            self.shared = SharedMemory(memory.fileno(), specs)
            self.address = self.shared.control.data_ptr()
            _C.zenflow_initialize(OWNER, self.address, len(specs))
            pickle.dump((memory.fileno(), specs, cores), arguments)
            arguments.seek(0)
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                stdin=arguments,
                pass_fds=[memory.fileno()],
                start_new_session=True,  # out of Ctrl-C's reach, so the trainer can still save
            )
        self.id, self.trainer_id = child.pid, os.getpid()
        self.stop = weakref.finalize(self, _stop, child, self.trainer_id)
        _C.zenflow_announce(OWNER, self.address, child.pid)


def _stop(child: subprocess.Popen[bytes], trainer_id: int) -> None:
    """The process holds nothing of its own, so it needs no time to end."""
    if os.getpid() == trainer_id:  # and not a fork of the trainer
        child.kill()
        child.wait()


def main() -> None:
    descriptor, specs, cores = pickle.load(sys.stdin.buffer)
    shared = SharedMemory(descriptor, specs)
    address = shared.control.data_ptr()
    try:
        threads = _C.ZenFlowThreads(OWNER, cores)
        _C.zenflow_serve(OWNER, address, threads, [shared.groups(slot) for slot in SLOTS], {})
    except BaseException as error:
        _C.zenflow_fail(OWNER, address, repr(error))
        raise
