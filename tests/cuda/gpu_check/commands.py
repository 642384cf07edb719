"""Runs commands side by side, until they end or their time is up."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int | None  # None if the time ran out
    output: str

    def last_line(self):
        return self.output.strip().rpartition("\n")[2]


def _end(process):
    """Python first prints where each of its threads is, as it has PYTHONFAULTHANDLER."""
    if process.poll() is None:
        process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_together(commands, deadline, **env):
    """`commands` maps names to commands. Yields each name and Outcome as it ends."""
    env = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **env}
    with contextlib.ExitStack() as stack:
        running, logs = {}, {}
        for name, command in commands.items():
            logs[name] = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            running[name] = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=logs[name],
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,  # so that its children can be ended with it
            )
            stack.callback(lambda name=name: name in running and _end(running[name]))
        while running:
            time.sleep(0.1)
            is_late = time.monotonic() > deadline
            for name in [
                name for name, each in running.items() if is_late or each.poll() is not None
            ]:
                status = running[name].poll()
                _end(running.pop(name))
                logs[name].seek(0)
                yield name, Outcome(status, logs[name].read())
