"""compat.async_io, against plain file reads and a bytearray model."""

import errno
import gc
import os
import random
import resource
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.swap.support import MIB, io_threads, limit, noise, open_files, raw, run_program
from torchops_ds.compat import async_io
from torchops_ds.compat.async_io import aio_handle


@pytest.fixture(scope="module")
def handle():
    return aio_handle(64 << 10, 8, False, True, 2)


@pytest.mark.parametrize("threads", [1, 3])
def test_awkward_sizes_from_a_buffer_offset_by_one_byte(folder, threads):
    handle = aio_handle(intra_op_parallelism=threads)
    for size in (0, 1, 511, 513, 4096, 4097, MIB + 100):
        path, source = folder / f"{size}.bin", noise(size + 1, size)[1:]
        assert handle.sync_pwrite(source, path) == 1
        assert path.read_bytes() == raw(source)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        target = torch.full((size + 2,), 7, dtype=torch.uint8)
        assert handle.sync_pread(target[1:-1], str(path)) == 1
        assert raw(target) == b"\7" + raw(source) + b"\7"


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_of_two_handles_agree_with_a_model(folder, seed):
    rng = random.Random(seed)
    handles = [
        aio_handle(rng.choice([512, 5000, MIB]), rng.choice([1, 4, 128]), seed & 1, seed >> 1, n)
        for n in (1, 3)
    ]
    names = [folder / "file", folder / "link"]
    names[0].touch()
    os.link(*names)
    model, reads = bytearray(), []

    def awkward():
        return rng.randrange(40) * 4096 + rng.choice([0, 0, 512, rng.randrange(4096)])

    for step in range(150):
        handle, path, offset, size = rng.choice(handles), rng.choice(names), awkward(), awkward()
        write = rng.random() < 0.5
        if not write:
            offset = min(offset, len(model))
            size = min(size, len(model) - offset)
        shift = rng.choice([0, 1, offset % 4096])
        buffer = handle.new_cpu_locked_tensor(shift + size, noise(0))[shift:]
        if write:
            buffer.copy_(noise(size, step))
            model.extend(bytes(max(0, offset + size - len(model)) if size else 0))
            model[offset : offset + size] = raw(buffer)
            handle.pwrite(buffer, path, step % 7 == 0, True, offset)
        else:
            reads.append((buffer, bytes(model[offset : offset + size])))
            handle.pread(buffer, path, step % 7 == 0, True, offset)
    assert sum(handle.wait() for handle in handles) == 150
    assert all(raw(buffer) == expected for buffer, expected in reads)
    assert names[0].read_bytes() == model


def test_return_values_count_requests(handle, disk):
    data, path = noise(5000), disk / "a"
    assert handle.wait() == 0
    assert handle.async_pwrite(data, path) == 0
    assert handle.pwrite(data, path, False, True, 5000) == 0
    assert handle.write(data, path, True, 10000) == 0
    assert handle.sync_pwrite(data, path, 15000) == 3
    assert handle.pwrite(data, path, True, False, 20000) == 1
    out = torch.zeros(5, 5000, dtype=torch.uint8)
    assert handle.async_pread(out[0], path) == 0
    assert handle.pread(out[1], path, validate=True, file_offset=5000, **{"async": True}) == 0
    assert handle.read(out[2], path, True, 10000) == 0
    assert handle.wait() == 2
    assert handle.sync_pread(out[3], path, 15000) == 1
    assert handle.pread(out[4], path, False, False, 20000) == 1
    assert raw(out) == path.read_bytes() == raw(data) * 5


def test_settings():
    def settings(handle):
        names = "block_size queue_depth single_submit overlap_events intra_op_parallelism"
        return [getattr(handle, f"get_{name}")() for name in names.split()]

    assert settings(aio_handle()) == [MIB, 128, False, False, 1]
    assert settings(aio_handle(1e6, 4, True, 1, 2)) == [1_000_000, 4, True, True, 2]
    older = aio_handle(num_threads=3)
    assert (older.get_thread_count(), older.get_alignment()) == (3, 1536)


@pytest.mark.parametrize(
    "arguments",
    [
        {"block_size": 0},
        {"block_size": 1.5},
        {"queue_depth": 1 << 20},
        {"single_submit": "no"},
        {"intra_op_parallelism": 0},
        {"intra_op_parallelism": 10**6},
        {"num_threads": 2, "intra_op_parallelism": 3},
    ],
    ids=str,
)
def test_bad_settings(arguments):
    with pytest.raises(ValueError, match=f"aio_handle: {next(iter(arguments))}: expected"):
        aio_handle(**arguments)


def test_bad_arguments_create_no_file(handle, disk):
    freed, path = torch.ones(9), disk / "a"
    freed.untyped_storage().resize_(0)
    for buffer in (b"bytes", torch.ones(3).to_sparse(), torch.ones(3, device="meta"), freed):
        with pytest.raises(ValueError, match="sync_pwrite: buffer: expected"):
            handle.sync_pwrite(buffer, path)
    for name in (None, 3, f"{path}\0"):
        with pytest.raises(ValueError, match="sync_pwrite: filename: expected"):
            handle.sync_pwrite(noise(1), name)
    for offset in (-1, 1 << 62, 1 << 70):
        with pytest.raises(ValueError, match="expected"):
            handle.sync_pwrite(noise(1), path, offset)
    with pytest.raises(ValueError, match="sync_pread: buffer: expected elements with memory"):
        handle.sync_pread(torch.ones(1).expand(4), path)
    assert not list(disk.iterdir())


def test_strided_buffers(handle, disk):
    source, base = torch.randn(30, 50, requires_grad=True).t(), torch.zeros(50, 60)
    handle.async_pwrite(source, disk / "a")
    handle.async_pread(base[:, ::2], disk / "a")
    assert handle.wait() == 2
    assert (disk / "a").read_bytes() == raw(source) == raw(base[:, ::2])
    assert not base[:, 1::2].any()


def test_ctrl_c_in_a_wait_leaves_no_strided_buffer_unfilled(handle, disk, monkeypatch):
    data, copy = noise(100), async_io.memory.copy
    handle.sync_pwrite(data, disk / "a")
    buffers = [torch.zeros(200, dtype=torch.uint8)[::2] for _ in range(2)]
    for buffer in buffers:
        handle.async_pread(buffer, disk / "a")

    def copy_and_press(destination, source):
        monkeypatch.undo()
        copy(destination, source)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(async_io.memory, "copy", copy_and_press)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            handle.wait()
    finally:
        signal.signal(signal.SIGINT, before)
    handle.wait()
    assert all(torch.equal(buffer, data) for buffer in buffers)


def test_descriptor_stays_the_callers(handle, disk):
    data = noise(MIB + 3)
    descriptor = os.open(disk / "a", os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_APPEND)
    assert handle.async_pwrite(data, descriptor, len(data)) == 0
    assert handle.wait() == 1
    assert handle.async_pwrite(data, fd=descriptor, file_offset=0) == 0
    os.close(descriptor)
    assert handle.wait() == 1
    assert (disk / "a").read_bytes() == raw(data) * 2
    with open(disk / "a", "rb") as file, pytest.raises(OSError, match="not open for writing"):
        handle.async_pwrite(data, file.fileno(), 0)


def test_module_functions(disk):
    data, out, copy = torch.randn(1001), torch.zeros(1001), torch.zeros(7, 143)
    assert async_io.aio_write(data, disk / "a", 4096, 2, False, True, True) == 0
    assert async_io.aio_read(out, disk / "a", 4096, 2, True, False, True) == 0
    assert async_io.deepspeed_memcpy(copy, out) == 0
    assert raw(copy) == raw(data)
    with pytest.raises(ValueError, match="deepspeed_memcpy: src: expected 1001 elements"):
        async_io.deepspeed_memcpy(copy, out[1:])


@pytest.mark.parametrize(
    ("write", "name", "code"),
    [
        (False, "missing", errno.ENOENT),
        (False, "short", errno.ENODATA),
        (False, "folder", errno.EISDIR),
        (False, "fifo", errno.ESPIPE),
        (False, "n" * 300, errno.ENAMETOOLONG),
        (True, "n" * 300, errno.ENAMETOOLONG),
        (True, "folder", errno.EISDIR),
        (True, "fifo", errno.ENXIO),
        (True, "missing/\udcff", errno.ENOENT),
        (True, "/dev/full", errno.ENOSPC),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_failure_names_the_path_and_the_handle_still_works(handle, disk, write, name, code):
    (disk / "short").write_bytes(bytes(4096))
    (disk / "folder").mkdir()
    os.mkfifo(disk / "fifo")
    data, buffer = noise(4 * MIB), torch.ones(8192, dtype=torch.uint8)
    handle.async_pwrite(data, disk / "good")
    with pytest.raises(OSError) as caught:
        (handle.async_pwrite if write else handle.async_pread)(buffer, disk / name)
        handle.wait()
    assert (caught.value.errno, caught.value.filename) == (code, str(disk / name))
    assert type(caught.value) is type(OSError(code, ""))
    assert not open_files(disk), "every earlier request has ended"
    assert (disk / "good").read_bytes() == raw(data)
    assert buffer.all()
    handle.wait()
    assert handle.sync_pread(buffer, disk / "good") == 1
    assert raw(buffer) == raw(data[:8192])


@pytest.mark.parametrize("size", [100_000, MIB])
def test_file_size_limit(handle, folder, size):
    with limit(resource.RLIMIT_FSIZE, 64 << 10), pytest.raises(OSError) as caught:
        handle.async_pwrite(noise(size), folder / "a")
        handle.async_pwrite(noise(size), folder / "b")
        handle.wait()
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(folder / "a"))
    assert f"1 more failed; {folder / 'b'}" in str(caught.value)
    assert handle.sync_pwrite(noise(size), folder / "a") == 1


def test_many_requests_with_few_descriptors(handle, disk):
    data = noise(64 << 10)
    with limit(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + 8):
        for _ in range(500):
            handle.async_pwrite(data, disk / "a")
        assert handle.wait() == 500


def test_buffer_outlives_its_request(handle, disk):
    for index in range(8):
        tensor = torch.full((40 * MIB if index == 0 else MIB,), index, dtype=torch.uint8)
        handle.async_pwrite(tensor, disk / str(index))
        tensor.data = torch.empty(0, dtype=torch.uint8)
    assert handle.wait() == 8
    assert all(not (disk / str(index)).read_bytes().strip(bytes([index])) for index in range(8))


def test_dropped_handle_is_drained_and_leaks_nothing(disk):
    gc.collect()
    before, data = io_threads(), noise(8 * MIB)
    handle = aio_handle(intra_op_parallelism=4)
    handle.async_pwrite(data, disk / "a")
    del handle
    assert (disk / "a").read_bytes() == raw(data)
    assert io_threads() <= before and not open_files(disk)


@pytest.mark.parametrize("stride", [1, 2])
def test_threads_share_a_handle(handle, disk, stride):
    def work(seed):
        for step in range(25):
            data = noise(30_001, 100 * seed + step)
            out = torch.zeros(30_001 * stride, dtype=torch.uint8)[::stride]
            handle.async_pwrite(data, disk / "a", seed * len(data))
            handle.async_pread(out, disk / "a", seed * len(data))
            handle.wait()
            assert torch.equal(out, data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_other_threads_run_during_a_wait(disk):
    # With so long an interval, the GIL changes hands only where it is released.
    handle, go, ran = aio_handle(4096, 1), threading.Lock(), []
    go.acquire()
    other = threading.Thread(target=lambda: ran.append(go.acquire()))
    other.start()
    handle.async_pwrite(noise(8 * MIB), disk / "a")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        go.release()
        handle.wait()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_fork_permissions_and_exit(disk):
    result = run_program(
        """
        import os, sys, threading, pytest, torch
        from torchops_ds.compat.async_io import aio_handle
        from torchops_ds.swap import Queue

        torch.set_num_threads(1)
        ops, data = torch.ops.deepspeed, torch.ones(8 << 20, dtype=torch.uint8)
        handle, queue = aio_handle(4096, 1), Queue()
        locked = handle.new_cpu_locked_tensor(9, data).fill_(1)
        handle.async_pwrite(data, "busy")
        ops.swap_out_async(queue.token, data, "queued")
        if os.fork() == 0:
            for call in (
                lambda: handle.sync_pwrite(data, "never"),
                handle.wait,
                lambda: ops.swap_out_async(queue.token, data, "never"),
                lambda: ops.swap_in(queue.token, data, "busy"),
                lambda: ops.swap_wait(queue.token),
            ):
                with pytest.raises(RuntimeError, match="after fork"):
                    call()
            queue.close()
            assert locked.all()
            assert aio_handle().sync_pwrite(data[:10], "busy") == 1
            os.chmod("busy", 0)
            root = os.geteuid() == 0
            if root:
                os.seteuid(65534)
            with pytest.raises(PermissionError, match="busy"):
                aio_handle().sync_pread(data, "busy")
            if root:
                os.seteuid(0)
            os.chmod("busy", 0o600)
            sys.exit(0)
        assert os.wait()[1] == 0 and handle.wait() == 1

        def forever(own=aio_handle()):
            while True:
                own.sync_pwrite(data, "daemon")

        threading.Thread(target=forever, daemon=True).start()
        handle.async_pwrite(data.clone(), "at exit")
        handle.async_pread(data.clone(), "busy", 1)
        ops.swap_out_async(queue.token, data, "queued at exit")
        ops.swap_out_async(queue.token, data, "/dev/full")
        """,
        disk,
        check=False,
    )
    assert result.returncode == 1 and "Assert" not in result.stderr
    assert "No data available" in result.stderr and "No space left" in result.stderr
    for name in ("busy", "queued", "at exit", "queued at exit"):
        assert (disk / name).read_bytes() == b"\1" * (8 * MIB)
    assert not (disk / "never").exists()
