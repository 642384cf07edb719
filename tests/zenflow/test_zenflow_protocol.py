"""The zenflow_adam_* functions. Workers are threads or forks here, which start at once."""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import kernels
from tests.support.process import run_python
from torchops_ds._conformance import reference
from torchops_ds.compat import cpu_adam as op

from .support import CORES, PATIENCE, ended_by_ctrl_c, eventually, paused, pinned_cores

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

OPTIMIZER = 7001
F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
NAMES = ["param", "grad0", "grad1", "exp_avg0", "exp_avg1", "exp_avg_sq0", "exp_avg_sq1", "stale"]


def make_group(size=100, dtype=F32, state_dtype=F32, stale_dtype=None):
    noise = [torch.randn(size).to(dtype) for _ in range(3)]
    moments = [torch.zeros(size, dtype=state_dtype) for _ in range(4)]
    tensors = [*noise, *moments, torch.zeros(size, dtype=stale_dtype or dtype)]
    return {name: tensor.share_memory_() for name, tensor in zip(NAMES, tensors, strict=True)}


def settings(number, step):
    """lr, the betas, eps, decay and bias correction: different for each group and step."""
    return [0.01 / step, 0.9 - 0.1 * (number % 5), 0.99, 1e-6, 0.1 * (number % 3), 1 - number % 2]


class Rig:
    """A control block with its tensors, and copies that adam_update keeps in step."""

    def __init__(self, *groups, adamw=True, cores=CORES):
        self.groups, self.adamw, self.cores = groups or [make_group()], adamw, cores
        self.expected = [{name: t.clone() for name, t in g.items()} for g in self.groups]
        self.control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8).share_memory_()
        self.address = self.control.data_ptr()
        op.zenflow_adam_ctrl_init(self.address, len(self.groups))

    def serve(self, groups=None):
        op.create_adam(OPTIMIZER, 1e-3, 0.9, 0.999, 1e-8, 0, self.adamw, False)
        handle = op.zenflow_adam_create(OPTIMIZER, self.cores)
        try:
            for group in groups or self.groups:
                op.zenflow_adam_register_group(handle, *group.values())
            op.zenflow_adam_run_worker(handle, self.address)
        finally:
            op.zenflow_adam_destroy(handle)

    @contextlib.contextmanager
    def thread(self, groups=None):
        with ThreadPoolExecutor(1) as pool:
            try:
                yield pool.submit(self.serve, groups)
            finally:
                op.zenflow_adam_ctrl_exit(self.address)

    def send(self, slot=0, step=1):
        rows = [settings(number, step) for number in range(len(self.groups))]
        op.zenflow_adam_submit(self.address, slot, step, *map(list, zip(*rows, strict=True)))

    def submit(self, slot=0, step=1):
        self.send(slot, step)
        self.expect(slot, step)

    def expect(self, slot=0, step=1):
        for number, group in enumerate(self.expected):
            *numbers, corrected = settings(number, step)
            tensors = [group[f"{name}{slot}"] for name in ("grad", "exp_avg", "exp_avg_sq")]
            torch.ops.deepspeed.adam_update(
                step, *numbers, bool(corrected), group["param"], *tensors, self.adamw
            )
            group["stale"].copy_(group["param"])

    def wait(self, timeout=PATIENCE):
        return op.zenflow_adam_wait(self.address, timeout)

    def assert_in_step(self):
        torch.testing.assert_close(list(self.groups), self.expected, rtol=0, atol=0)


@contextlib.contextmanager
def forked(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


instruction_set = kernels.kernel_fixture(kernels.INSTRUCTION_SETS)


@pytest.fixture
def handle():
    op.create_adam(OPTIMIZER)
    handle = op.zenflow_adam_create(OPTIMIZER, CORES)
    yield handle
    op.zenflow_adam_destroy(handle)


@pytest.mark.parametrize("adamw", [True, False])
@pytest.mark.parametrize("cores", [CORES, CORES[:1], CORES * 2, []], ids=len)
def test_equals_adam_update_bit_for_bit(adamw, cores):
    mixes = [(F32, F32), (F16, F32), (F16, F16), (BF16, F32), (BF16, BF16), (F64, F64)]
    groups = [make_group(70_001, *mix) for mix in [*mixes, (F32, F32, BF16)]]
    groups += [make_group(size) for size in (0, 1, 33, 300_007)]
    rig = Rig(*groups, adamw=adamw, cores=cores)
    with rig.thread():
        for slot, step in [(0, 2), (1, 4), (0, 6), (0, 7)]:
            rig.submit(slot, step)
            assert rig.wait()
            rig.assert_in_step()


def test_follows_the_formula_in_another_process():
    rig = Rig(make_group(100_003))
    group = rig.groups[0]
    before = [reference.exact(group[name]) for name in ("param", "grad1", *NAMES[4:7:2])]
    expected = reference.adam(
        *before[:2], before[2:], 3, reference.Hyperparameters(*settings(0, 3))
    )
    with forked(rig.serve) as worker:
        rig.send(1, 3)
        assert rig.wait()
        op.zenflow_adam_ctrl_exit(rig.address)
        worker.join(PATIENCE)
        assert worker.exitcode == 0
    got = [group[name] for name in ("stale", "exp_avg1", "exp_avg_sq1")]
    torch.testing.assert_close(got, [value.float() for value in (expected.param, *expected.states)])
    assert not group["exp_avg0"].any()


@pytest.mark.parametrize("offset", [0, 1, 4, 8])
def test_a_stale_copy_at_any_alignment(offset, instruction_set):
    group, buffer = make_group(70_001), torch.full((70_020,), 7.0)
    group["stale"] = buffer[offset : offset + 70_001]
    rig = Rig(group)
    with rig.thread():
        rig.submit()
        assert rig.wait()
    rig.assert_in_step()
    assert (buffer[:offset] == 7).all() and (buffer[offset + 70_001 :] == 7).all()


def test_strided_tensors():
    group = {name: tensor.view(300, 200) for name, tensor in make_group(60_000).items()}
    group["param"] = torch.randn(300, 400)[:, ::2]
    group["grad0"] = torch.randn(200, 300).t()
    rig = Rig(group)
    with rig.thread():
        rig.submit()
        assert rig.wait()
    rig.assert_in_step()


@pytest.mark.parametrize("stale", [None, torch.empty(0)])
def test_the_stale_copy_is_optional(stale):
    rig = Rig()
    with rig.thread([{**rig.groups[0], "stale": stale}]):
        rig.submit()
        assert rig.wait()
    assert torch.equal(rig.groups[0]["param"], rig.expected[0]["param"])


def test_a_tensor_may_move_to_shared_memory_after_registration(handle):
    rig = Rig({name: tensor.clone() for name, tensor in make_group().items()})
    op.zenflow_adam_register_group(handle, *rig.groups[0].values())
    for tensor in rig.groups[0].values():
        tensor.share_memory_()
    rig.submit()
    op.zenflow_adam_ctrl_exit(rig.address)
    op.zenflow_adam_run_worker(handle, rig.address)
    rig.assert_in_step()


def test_threads_are_pinned_and_end_with_their_handle():
    op.create_adam(OPTIMIZER)
    before = pinned_cores(os.getpid())
    handle = op.zenflow_adam_create(OPTIMIZER, CORES)
    eventually(lambda: pinned_cores(os.getpid()) == sorted(before + [[core] for core in CORES]))
    op.zenflow_adam_destroy(handle)
    eventually(lambda: pinned_cores(os.getpid()) == before)


def test_submits_queue_up_and_completions_are_counted():
    rig = Rig(make_group(), make_group())
    for step in range(1, 6):  # with no worker yet, so none can have been taken
        rig.submit(step % 2, step)
    assert not rig.wait(0) and not rig.wait(0.01)
    with rig.thread() as served:
        rig.submit(0, 6)
    served.result()  # it was told to exit, and finished its queue first
    assert [rig.wait() for _ in range(7)] == [True] * 6 + [False]
    rig.assert_in_step()
    with pytest.raises(RuntimeError, match="told to exit"):
        rig.send()


def test_more_submits_than_the_ring_holds():
    rig = Rig(make_group(8))
    with rig.thread():
        rig.submit()
        assert rig.wait()
        for step in range(2, 2500):
            rig.submit(step % 2, step)
        assert all(rig.wait() for _ in range(2, 2500))
        assert not rig.wait(0)
    rig.assert_in_step()


def test_trainer_threads_lose_no_command_and_no_completion():
    rig = Rig(make_group(8))

    def train(_):
        return sum(rig.send() or rig.wait() for _ in range(300))

    with rig.thread(), ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(train, range(4))) == 1200
        assert not rig.wait(0)
    for _ in range(1200):
        rig.expect()
    rig.assert_in_step()


def test_1024_groups_and_a_full_ring_without_a_worker():
    rig = Rig(*[{name: torch.rand(2) for name in NAMES} for _ in range(1024)])
    for step in range(1, 9):
        rig.submit(step % 2, step)
    with pytest.raises(RuntimeError, match="8 updates are queued, and no worker has started"):
        rig.send()
    with rig.thread():
        assert all(rig.wait() for _ in range(8))
    rig.assert_in_step()


def start_long_job(rig):
    for step in range(1, 1001):
        rig.send(0, step)


def test_a_worker_killed_in_mid_step_raises_in_the_trainer():
    rig = Rig(make_group(4_000_000))
    start_long_job(rig)
    with forked(rig.serve) as worker:
        assert rig.wait()
        worker.kill()  # and it is left unreaped
        with pytest.raises(RuntimeError, match=rf"worker \(process {worker.pid}\) has died"):
            while rig.wait(math.inf):
                pass
        with pytest.raises(RuntimeError, match="has died"):  # once the ring is full
            start_long_job(rig)
            start_long_job(rig)


@pytest.mark.parametrize("busy", [True, False])
def test_a_worker_exits_when_its_trainer_is_killed(busy):
    rig = Rig(make_group(4_000_000))
    started = multiprocessing.get_context("fork").Event()

    def train():
        op.zenflow_adam_ctrl_init(rig.address, 1)
        start_long_job(rig) if busy else rig.send()
        started.set()
        time.sleep(PATIENCE)

    with forked(train) as trainer:
        assert started.wait(PATIENCE)
        with forked(rig.serve) as worker:
            assert rig.wait()
            trainer.kill()
            worker.join(PATIENCE)
            assert worker.exitcode == 0
    finished = 1
    with pytest.raises(RuntimeError, match="its trainer has died"):
        while rig.wait():
            finished += 1
    assert finished < 1000


def test_ctrl_c_ends_a_wait_and_a_blocked_submit_and_loses_nothing():
    rig = Rig(make_group(8))
    with forked(rig.serve) as worker:
        rig.submit()
        assert rig.wait()
        with paused(worker.pid):
            for step in range(2, 1026):
                rig.submit(0, step)
            with ended_by_ctrl_c():
                rig.wait(math.inf)
            with ended_by_ctrl_c():
                rig.send()
        assert all(rig.wait() for _ in range(1024))
        assert not rig.wait(0)
    rig.assert_in_step()


WAITING_AT_EXIT = """
import threading, torch
from torchops_ds.compat import cpu_adam as op

def watch(control, started):
    op.zenflow_adam_ctrl_init(control.data_ptr(), 1)
    while not op.zenflow_adam_wait(control.data_ptr(), 0.005):
        started.set()

control, started = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8), threading.Event()
threading.Thread(target=watch, args=(control, started), daemon=True).start()
started.wait()
"""


def test_a_daemon_thread_may_be_waiting_at_exit():
    result = run_python("-c", WAITING_AT_EXIT, check=False)
    assert result.returncode == 0, result.stderr


def test_ctrl_c_in_the_worker_reaches_the_trainer():
    rig = Rig()

    def serve():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            rig.serve()

    with forked(serve) as worker:
        rig.send()
        assert rig.wait()
        os.kill(worker.pid, signal.SIGINT)
        with pytest.raises(RuntimeError, match="the worker failed: KeyboardInterrupt"):
            rig.wait()


@pytest.mark.parametrize(
    "copies, reason", [(1, "expected 2 registered groups"), (2, "expected memory of its own")]
)
def test_a_failure_in_the_worker_reaches_the_trainer(copies, reason):
    rig = Rig(make_group(), make_group())
    rig.send()
    with rig.thread(rig.groups[:1] * copies) as served:
        with pytest.raises(RuntimeError, match=f"the worker failed: .*{reason}"):
            rig.wait()
        with pytest.raises(RuntimeError, match="the worker failed"):
            rig.send()
    assert isinstance(served.exception(), ValueError)
    rig.assert_in_step()


def test_a_second_worker_is_refused_and_the_first_goes_on():
    rig = Rig()
    with rig.thread():
        rig.submit()
        assert rig.wait()
        with pytest.raises(RuntimeError, match="already has"):
            rig.serve()
        rig.submit(1, 2)
        assert rig.wait()
    rig.assert_in_step()


def test_a_handle_from_before_a_fork_raises_instead_of_hanging(handle):
    rig = Rig(make_group(100_000))
    op.zenflow_adam_register_group(handle, *rig.groups[0].values())

    def serve():
        with contextlib.suppress(RuntimeError):
            op.zenflow_adam_run_worker(handle, rig.address)

    rig.send()
    with forked(serve), pytest.raises(RuntimeError, match="created before a fork"):
        rig.wait()


@pytest.mark.parametrize(
    "position, value, message",
    [
        (0, 2, "slot: expected 0 or 1, got 2"),
        (0, -1, "slot"),
        (1, 0, "step: expected an integer >= 1, got 0"),
        (1, 1.5, "step"),
        (1, math.inf, "step"),
        (2, [0.1], r"lrs: expected length 2 \(one for each group\), got 1"),
        (2, [0.1, math.nan], r"lrs\[1\]"),
        (3, [0.9, 1], r"beta1s\[1\]"),
        (4, [0.9] * 3, "beta2s: expected length 2"),
        (5, [-1, 0], r"epss\[0\]"),
        (6, [], "weight_decays: expected length 2"),
        (7, [1, 2], r"bias_corrections\[1\]"),
    ],
)
def test_a_bad_submit_queues_nothing(position, value, message):
    rig = Rig(make_group(), make_group())
    arguments = [0, 1, [0.1, 0], [0.9] * 2, [0.9] * 2, [0, 0], [0, torch.tensor(0.1)], [True, 0]]
    arguments[position] = value
    with rig.thread(), pytest.raises(ValueError, match=f"zenflow_adam_submit: {message}"):
        op.zenflow_adam_submit(rig.address, *arguments)
    assert not rig.wait()
    rig.assert_in_step()


def freed():
    tensor = torch.zeros(100)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "name, make, message",
    [
        ("exp_avg_sq1", lambda group: torch.zeros(99), r"shape \[100\]"),
        ("stale", lambda group: torch.zeros(101), r"shape \[100\]"),
        ("grad1", lambda group: torch.zeros(100, dtype=torch.int32), "float32"),
        ("exp_avg0", lambda group: torch.zeros(100, dtype=F64), "float32"),
        ("param", lambda group: torch.zeros(100, device="meta"), "a dense CPU tensor"),
        ("grad0", lambda group: torch.zeros(100).to_sparse(), "a dense CPU tensor"),
        ("exp_avg1", lambda group: freed(), "a storage of 400 bytes"),
        ("stale", lambda group: group["param"], ""),
    ],
)
def test_bad_tensors_are_refused(handle, name, make, message):
    group = make_group()
    group[name] = make(group)
    with pytest.raises(ValueError, match=f"zenflow_adam_register_group: .*{name}.*{message}"):
        op.zenflow_adam_register_group(handle, *group.values())


def test_bad_handles_cores_and_blocks():
    op.create_adam(OPTIMIZER)
    rig, gone = Rig(), op.zenflow_adam_create(OPTIMIZER, CORES)
    op.zenflow_adam_destroy(gone)
    blank = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8)
    for argument, function, *arguments in [
        ("optimizer_id", op.zenflow_adam_create, -5, CORES),
        (r"cores\[1\]", op.zenflow_adam_create, OPTIMIZER, [CORES[0], -1]),
        (r"cores\[0\]", op.zenflow_adam_create, OPTIMIZER, [8000]),
        (r"cores\[0\]", op.zenflow_adam_create, OPTIMIZER, [2**40]),
        ("handle", op.zenflow_adam_register_group, gone, *make_group().values()),
        ("handle", op.zenflow_adam_run_worker, gone, rig.address),
        ("handle", op.zenflow_adam_destroy, gone),
        ("n_groups", op.zenflow_adam_ctrl_init, blank.data_ptr(), 0),
        ("n_groups", op.zenflow_adam_ctrl_init, blank.data_ptr(), 1025),
        ("address", op.zenflow_adam_ctrl_init, 0, 1),
        ("address", op.zenflow_adam_wait, blank.data_ptr(), 0),
        ("address", op.zenflow_adam_ctrl_exit, rig.address + 1),
        ("timeout_s", op.zenflow_adam_wait, rig.address, -1),
        ("timeout_s", op.zenflow_adam_wait, rig.address, math.nan),
    ]:
        with pytest.raises(ValueError, match=f"{function.__name__}: {argument}: expected"):
            function(*arguments)
