"""examples/fsdp2.py, under torchrun."""

import re

import pytest

from tests.support.process import run_python

from .ranks import LOOPBACK

pytestmark = pytest.mark.slow


WITH_LAGGING_THREADS = """
import os, pathlib, runpy, sys
import torch.distributed.checkpoint as dcp

def save(*arguments, original=dcp.save, **options):
    for thread in pathlib.Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), [min(os.sched_getaffinity(0))])
        if "gloo_runloop" in (thread / "comm").read_text():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
    sys.setswitchinterval(5)
    return original(*arguments, **options)

dcp.save = save
runpy.run_path("examples/fsdp2.py", run_name="__main__")
"""


def losses(ranks, *arguments, script="examples/fsdp2.py"):
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    program = ["-m", "torch.distributed.run", *launch, script, *arguments]
    lines = re.findall(r"step (\d+): loss ([\d.]+)", run_python(*program, env=LOOPBACK).stdout)
    return {int(step): float(loss) for step, loss in lines}


def test_the_example_trains_on_two_ranks(tmp_path):
    result = losses(2, "--steps", 20, "--checkpoint", tmp_path)
    assert result[20] < result[1] - 1
    assert (tmp_path / ".metadata").exists()


@pytest.mark.parametrize("optimizer", ["adam", "lion", "lamb"])
def test_the_example_resumes_on_one_rank(tmp_path, optimizer):
    straight = losses(2, "--optimizer", optimizer, "--steps", 20)
    assert straight[20] < straight[1] - 0.5
    arguments = ["--optimizer", optimizer, "--checkpoint", tmp_path]
    losses(2, *arguments, "--steps", 10)
    assert losses(1, *arguments, "--steps", 20) == {20: pytest.approx(straight[20], abs=2e-3)}


def test_the_example_ends_well_when_gloos_threads_lag_behind(tmp_path):
    (script := tmp_path / "lagging.py").write_text(WITH_LAGGING_THREADS)
    for step in range(1, 5):  # it is a race
        assert step in losses(2, "--steps", step, "--checkpoint", tmp_path, script=script)
