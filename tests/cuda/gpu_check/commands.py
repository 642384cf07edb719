"""Runs commands side by side, each into a log, until they end or their time is up."""

import os
import signal
import subprocess
import time
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int | None  # None if the time ran out
    output: str

    def last_line(self):
        return self.output.strip().rpartition("\n")[2]


def run_together(commands, folder, seconds, **env):
    """`commands` maps the name of a log to its command. Yields each name and Outcome as it ends."""
    deadline = time.monotonic() + seconds
    logs = {name: folder / f"{name}.log" for name in commands}
    running = {}
    try:
        for name, command in commands.items():
            with logs[name].open("w") as log:
                running[name] = subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
                    start_new_session=True,  # so that its children can be ended with it
                )
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            for name in [name for name, process in running.items() if process.poll() is not None]:
                status = running.pop(name).returncode
                yield name, Outcome(status, logs[name].read_text(errors="replace"))
    finally:
        for process in running.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    for name in running:
        yield name, Outcome(None, logs[name].read_text(errors="replace"))
