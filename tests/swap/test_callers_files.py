"""Descriptors with flags and rights of their own, leases, versions, and failures at exit."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys

import pytest
import torch

from torchops_ds.compat import async_io
from torchops_ds.compat.async_io import aio_handle

from .support import MIB, noise, open_files, raw, run_program

ops = torch.ops.deepspeed


@pytest.mark.parametrize("flag", [os.O_SYNC, os.O_DSYNC, 0])
def test_a_descriptors_sync_flag_holds(disk, flag):
    handle, data, seen = aio_handle(4096, 1), noise(MIB), set()
    descriptor = os.open(disk / "a", os.O_WRONLY | os.O_CREAT | flag)
    for _ in range(100):  # until the request was still running when we looked
        handle.async_pwrite(data, descriptor)
        for link in open_files(disk):
            with contextlib.suppress(OSError):
                if int(link.name) != descriptor:
                    seen.add(fcntl.fcntl(int(link.name), fcntl.F_GETFL) & os.O_SYNC)
        handle.wait()
        if seen:
            break
    os.close(descriptor)
    assert seen == {flag} and (disk / "a").read_bytes() == raw(data)


def test_a_writable_descriptor_of_a_read_only_file(disk):
    handle, data, root = aio_handle(), noise(MIB + 3), os.geteuid() == 0
    descriptor = os.open(disk / "a", os.O_WRONLY | os.O_CREAT, 0o444)
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    os.seteuid(65534 if root else os.geteuid())
    try:
        handle.async_pwrite(data, descriptor, 5)
    finally:
        os.seteuid(os.getuid())
    assert handle.wait() == 1 and fcntl.fcntl(descriptor, fcntl.F_GETFL) == flags
    os.close(descriptor)
    assert (disk / "a").read_bytes() == bytes(5) + raw(data)


HOLD_A_LEASE = """
import fcntl, os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
descriptor = os.open(sys.argv[1], os.O_RDWR)
fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
signal.sigtimedwait([signal.SIGIO], 60)
time.sleep(0.1)
os.write(descriptor, b"held")
"""


@pytest.mark.parametrize("way", ["async_pwrite", "sync_pread", "swap_out", "swap_in"])
def test_another_process_is_given_time_to_end_its_lease(disk, token, way):
    (path := disk / "a").write_bytes(b"....")
    data, handle = torch.full((2,), ord("x"), dtype=torch.uint8), aio_handle()
    command = [sys.executable, "-c", HOLD_A_LEASE, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        if way.startswith("swap"):
            getattr(ops, way)(token, data, str(path))
        else:
            getattr(handle, way)(data, path)
            handle.wait()
    writes = way in ("async_pwrite", "swap_out")
    assert (path.read_bytes(), raw(data)) == ((b"xxld", b"xx") if writes else (b"held", b"he"))


def test_the_callers_own_lease_is_not_broken(disk):
    descriptor, handle = os.open(disk / "a", os.O_RDWR | os.O_CREAT), aio_handle()
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which ends no process
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    handle.async_pwrite(noise(100), descriptor)
    assert handle.wait() == 1 and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_WRLCK
    os.close(descriptor)
    assert (disk / "a").read_bytes() == raw(noise(100))


READS = {
    "sync_pread": lambda handle, out, path: handle.sync_pread(out, path),
    "async_pread": lambda handle, out, path: (handle.async_pread(out, path), handle.wait()),
    "pread": lambda handle, out, path: handle.pread(out, path, False, False),
    "read": lambda handle, out, path: handle.read(out, path, False),
    "aio_read": lambda _, out, path: async_io.aio_read(out, path, 4096, 1, False, False, False),
    "deepspeed_memcpy": lambda _, out, path: async_io.deepspeed_memcpy(out, torch.ones(6)),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_read_gives_a_parameter_a_new_version(disk, device, read, transposed):
    handle, zeros = aio_handle(), torch.zeros(2, 3, device=device)
    param = torch.nn.Parameter(zeros.T if transposed else zeros)
    loss = param.square().sum()
    handle.sync_pwrite(torch.ones(6), disk / "a")
    version = param._version
    handle.sync_pwrite(param, disk / "b")
    assert param._version == version
    READS[read](handle, param, disk / "a")
    assert param.all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_a_failure_that_nobody_waited_for_fails_the_process(disk):
    result = run_program(
        """
        import os, sys, torch
        from torchops_ds.compat.async_io import aio_handle
        from torchops_ds.swap import Queue

        def queued(path):
            queue = Queue()
            torch.ops.deepspeed.swap_out_async(queue.token, torch.ones(9), path)
            return queue

        def handled(path):
            handle = aio_handle()
            handle.async_pwrite(torch.ones(9), path)
            return handle

        torch.set_num_threads(1)
        for start in (queued, handled):
            for path, kept, status in [("a", 1, 0), (FULL, 1, 0), (FULL, 0, 0), (FULL, 1, 7)]:
                if os.fork() == 0:
                    alive = [start(path)][:kept]
                    sys.exit(status)
                print(os.waitstatus_to_exitcode(os.wait()[1]), end="", flush=True)
        """.replace("FULL", "'/dev/full'"),
        disk,
    )
    assert result.stdout == "0117" * 2 and result.stderr.count("No space left") == 6
