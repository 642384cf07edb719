"""The swap ops in eager mode."""

import _thread
import copy
import errno
import gc
import operator
import os
import random
import resource
import signal

import pytest
import torch

from tests.swap.support import MIB, io_threads, limit, noise, open_files, raw
from torchops_ds._torch.dispatcher import has_kernel
from torchops_ds.swap import Queue, _ops
from torchops_ds.swap._queue import queues

ops = torch.ops.deepspeed
NAMES = ["swap_out", "swap_in", "swap_out_async", "swap_prefetch", "swap_wait"]
DTYPES = [
    *(torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.bool),
]
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, 3),
    "channels_last": lambda t: t.permute(0, 3, 1, 2),
    "sliced": lambda t: t[1:, :, ::2, 1:-1],
    "scalar": lambda t: t[1, 1, 1, 1],
    "empty": lambda t: t[:0].transpose(1, 2),
}


def used_bytes(token):
    return queues.resolve("test", token).used_bytes


def read(token, path, size, offset=0):
    out = torch.zeros(size, dtype=torch.uint8)
    ops.swap_in(token, out, str(path), offset)
    return raw(out)


def filled(dtype, seed):
    """Random bits, so NaN payloads must survive too."""
    data = noise(3 * 5 * 7 * 11 * dtype.itemsize, seed)
    return (data % 2 if dtype == torch.bool else data).view(dtype).view(3, 5, 7, 11)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stage_bytes", [48, 1000, MIB])
def test_files_hold_row_major_bytes(token, disk, monkeypatch, layout, stage_bytes):
    monkeypatch.setattr(_ops, "STAGE_BYTES", stage_bytes)
    view = LAYOUTS[layout]
    for index, dtype in enumerate(DTYPES if stage_bytes > 48 else [torch.float32]):
        source, path = view(filled(dtype, 1)), disk / str(index)
        ops.swap_out(token, source, str(path), 3)
        ops.swap_out_async(token, source, str(path), 3 + source.nbytes)
        ops.swap_prefetch(token, str(path), source.nbytes, 3 + source.nbytes)
        for offset in (3, 3 + source.nbytes):
            base, expected = filled(dtype, 2), filled(dtype, 2)
            ops.swap_in(token, view(base), str(path), offset)
            view(expected).copy_(source)
            assert raw(base) == raw(expected)
        assert path.read_bytes()[3:] == raw(source) * 2


@pytest.mark.parametrize("write", [ops.swap_out, ops.swap_out_async], ids=str)
def test_lazy_views_and_parameters(token, disk, write):
    values, path = torch.randn(6, 2, dtype=torch.complex64), disk / "a"
    packed = noise(24).view(torch.float4_e2m1fn_x2).view(4, 6).t()
    for source, expected in [
        (values.conj(), raw(values.conj())),
        (values.conj().imag, raw(-values.imag)),
        (values[:, :1].expand(6, 2), raw(values[:, [0, 0]])),
        (torch.nn.Parameter(values).t(), raw(values.t())),
        (packed, raw(packed.view(torch.uint8))),
    ]:
        write(token, source, str(path))
        assert read(token, path, source.nbytes) == expected
    write(token, values, str(path))
    conjugate, parameter = torch.zeros_like(values).conj(), torch.nn.Parameter(values * 0)
    for out in (conjugate, parameter):
        ops.swap_in(token, out, str(path))
        assert torch.equal(out, values)


def test_a_read_between_forward_and_backward_is_noticed(token, disk):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    ops.swap_out(token, weight, str(disk / "a"))
    loss.backward(retain_graph=True)
    ops.swap_in(token, weight, str(disk / "a"))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("budget", [0, 100_000, 64 * MIB])
def test_random_requests_of_two_queues_agree_with_a_model(folder, budget):
    rng, path = random.Random(budget), str(folder / "a")
    model = bytearray(raw(noise(300_000)))
    ranges = [(rng.randrange(200_000), rng.randrange(60_000)) for _ in range(6)]
    ranges += [(4096 * rng.randrange(40), 4096 * rng.randrange(9)) for _ in range(3)]
    with Queue(budget, block_size=8192) as one, Queue(budget) as other:
        ops.swap_out_async(one.token, noise(300_000), path)
        for step in range(500):
            token, (offset, size) = rng.choice([one, one, other]).token, rng.choice(ranges)
            action = rng.choices(NAMES, [1, 5, 2, 5, 0.3])[0]
            if action == "swap_in":
                skip = rng.choice([0, 0, size // 3])
                expected = model[offset + skip : offset + size]
                assert read(token, path, size - skip, offset + skip) == expected
            elif action == "swap_prefetch":
                ops.swap_prefetch(token, path, size, offset)
            elif action == "swap_wait":
                ops.swap_wait(token)
            else:
                data = noise(size, step)
                model[offset : offset + size] = raw(data)
                getattr(ops, action)(token, data, path, offset)
                data.zero_()
            assert used_bytes(token) <= budget
    assert (folder / "a").read_bytes() == model


def test_a_read_of_a_hole_follows_the_write_that_makes_it(token, disk):
    ops.swap_out_async(token, noise(32 * MIB), str(disk / "busy"))
    ops.swap_out_async(token, noise(1), str(disk / "a"), MIB)
    assert read(token, disk / "a", 100) == bytes(100)


def test_swap_in_takes_the_prefetch_even_after_writes_elsewhere(token, disk, monkeypatch):
    data, path = noise(2 * MIB), str(disk / "a")
    ops.swap_out(token, data, path)
    for _ in range(2):
        ops.swap_prefetch(token, path, MIB)
    ops.swap_out(token, data[:100], path, MIB)
    ops.swap_wait(token)
    assert used_bytes(token) == MIB
    monkeypatch.delattr(_ops, "_read")
    odd = torch.zeros(1000)
    ops.swap_in(token, odd, path, 1)
    assert raw(odd) == raw(data[1:4001])
    assert read(token, disk / "." / "a", MIB) == raw(data[:MIB])
    assert used_bytes(token) == 0


@pytest.mark.parametrize("writer", ["append", "replace", "recreate"])
def test_a_prefetch_notices_writes_that_bypass_the_ops(token, folder, writer):
    path = folder / "a"
    ops.swap_out(token, noise(5000), str(path))
    ops.swap_prefetch(token, str(path), 5000)
    ops.swap_wait(token)
    if writer == "recreate":
        path.unlink()
    # One byte longer, so the test does not rest on how finely the kernel keeps time.
    (folder / "new" if writer == "replace" else path).write_bytes(b"x" * 5001)
    if writer == "replace":
        os.replace(folder / "new", path)
    ops.swap_out(token, noise(1), str(path), 6000)
    assert read(token, path, 5000) == b"x" * 5000


def test_budget(disk):
    data, path = noise(3 * MIB), disk / "a"
    with Queue(budget_bytes=2 * MIB) as queue:
        token = queue.token
        ops.swap_out_async(token, data, str(path))
        assert path.read_bytes() == raw(data), "too large for a snapshot, so written at once"
        for index in range(3):
            ops.swap_prefetch(token, str(path), MIB, index * MIB)
        assert used_bytes(token) == 2 * MIB
        assert read(token, path, MIB, 2 * MIB) == raw(data[2 * MIB :])
        assert used_bytes(token) == 2 * MIB, "the third prefetch was dropped"
        for index in range(3):
            ops.swap_out_async(token, data[: 2 * MIB], str(disk / "b"), index * 2 * MIB)
            assert used_bytes(token) <= 2 * MIB
        assert read(token, path, MIB) == raw(data[:MIB])
    assert (disk / "b").read_bytes() == raw(data[: 2 * MIB]) * 3


def test_tokens(disk):
    path, before = str(disk / "a"), (io_threads(), torch.get_rng_state())
    with torch.device("meta"), torch.inference_mode():
        queue = Queue()
    assert torch.equal(torch.get_rng_state(), before[1])
    ops.swap_out_async(queue.token.clone(), noise(MIB), path)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(queue)
    queue.close()
    queue.close()
    assert (disk / "a").read_bytes() == raw(noise(MIB))
    for bad in (queue.token, torch.tensor([5]), torch.ones(1), torch.tensor([1, 2])):
        with pytest.raises(ValueError, match="swap_out: token: expected"):
            ops.swap_out(bad, noise(1), path)
        with pytest.raises(ValueError, match="swap_wait: token: expected"):
            ops.swap_wait(bad)

    token = Queue().token
    gc.collect()
    ops.swap_out_async(token, noise(MIB, 1), path)
    del token
    assert (disk / "a").read_bytes() == raw(noise(MIB, 1))
    assert io_threads() <= before[0] and not open_files(disk)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_arguments(token, disk, device):
    path, tensor = str(disk / "a"), torch.ones(4, device=device)
    for call, message in [
        (lambda: ops.swap_out(token, tensor, path, -1), "swap_out: offset: expected at least 0"),
        (lambda: ops.swap_out_async(token, tensor, path, 2**63 - 1), "ends by byte 2"),
        (lambda: ops.swap_out(token, tensor, path + "\0"), "swap_out: path: expected"),
        (lambda: ops.swap_in(token, tensor.expand(2, 4), path), "swap_in: out: expected"),
        (lambda: ops.swap_prefetch(token, path, -1), "swap_prefetch: nbytes: expected"),
        (lambda: ops.swap_out(token, torch.ones(2).to_sparse(), path), "plain strided"),
        (lambda: Queue(budget_bytes=-1), "Queue: budget_bytes: expected"),
        (lambda: Queue(queue_depth=0), "Queue: queue_depth: expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not list(disk.iterdir())


@pytest.mark.parametrize("step", [1, 2])
def test_a_short_file_changes_nothing(token, disk, monkeypatch, step):
    monkeypatch.setattr(_ops, "STAGE_BYTES", 1024)
    (disk / "a").write_bytes(bytes(4096))
    out = torch.ones(8192 * step, dtype=torch.uint8)[::step]
    ops.swap_prefetch(token, str(disk / "a"), 8192)
    with pytest.raises(OSError, match="at least 8192 bytes, got 4096") as caught:
        ops.swap_in(token, out, str(disk / "a"))
    assert (caught.value.errno, caught.value.filename) == (errno.ENODATA, str(disk / "a"))
    assert out.all()
    ops.swap_wait(token)
    assert read(token, disk / "a", 4096) == bytes(4096)


def test_failures_at_the_call(token, disk):
    with pytest.raises(FileNotFoundError):
        read(token, disk / "missing", 1)
    with pytest.raises(FileNotFoundError):
        ops.swap_prefetch(token, str(disk / "missing"), 1)
    with pytest.raises(IsADirectoryError):
        ops.swap_out_async(token, noise(1), str(disk))
    with pytest.raises(OSError, match="n" * 300):
        ops.swap_out(token, noise(1), str(disk / ("n" * 300)))
    with pytest.raises(OSError, match="No space left"):
        ops.swap_out(token, noise(10)[::2], "/dev/full")
    ops.swap_wait(token)


@pytest.mark.parametrize("where", ["swap_wait", "swap_in", "close"])
def test_a_failed_snapshot_is_reported_once(disk, where):
    path, queue = disk / "a", Queue()
    ops.swap_out(queue.token, noise(MIB), str(path))
    with limit(resource.RLIMIT_FSIZE, 64 << 10), pytest.raises(OSError) as caught:
        ops.swap_out_async(queue.token, noise(MIB, 1), str(path))
        if where == "swap_wait":
            ops.swap_wait(queue.token)
        elif where == "swap_in":
            read(queue.token, path, MIB)
        else:
            queue.close()
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert not open_files(disk)
    queue.close()


def test_ctrl_c_during_a_wait_does_not_hide_its_failure(token):
    ops.swap_out_async(token, noise(1), "/dev/full")
    calls = [_thread.interrupt_main, queues.resolve("test", token).wait]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            try:
                # No bytecode runs between the two, so the signal is pending when the wait ends.
                list(map(operator.methodcaller("__call__"), calls))
            finally:
                signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs pending handlers
    finally:
        signal.signal(signal.SIGINT, before)
    assert getattr(caught.value.__context__, "errno", None) == errno.ENOSPC


def test_a_failed_prefetch_is_reported_by_the_wait(token, disk):
    (disk / "a").touch()
    ops.swap_prefetch(token, str(disk / "a"), 1)
    with pytest.raises(OSError, match="No data"):
        ops.swap_wait(token)
    assert used_bytes(token) == 0


@pytest.mark.parametrize("name", NAMES)
def test_registration(name):
    assert torch.Tag.cudagraph_unsafe in getattr(ops, name).default.tags
    for key in ("CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd", "Meta"):
        assert has_kernel(f"deepspeed::{name}", key)
