"""AdamWorker. Starting its process takes seconds, so each test gets much out of one."""

import contextlib
import copy
import gc
import io
import math
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.process import ROOT, run_python
from tests.support.steps import assert_same_bits
from tests.support.training import params_of
from torchops_ds.optim import FusedAdam
from torchops_ds.zenflow import AdamWorker

from .support import CORES, PATIENCE, ended_by_ctrl_c, eventually, has_ended, paused, pinned_cores


def varied_groups(device):
    """Every dtype, layout and option of FusedAdam. Each call gives the same values."""
    generator = torch.Generator().manual_seed(1)

    def param(*shape, dtype=torch.float32, **layout):
        return nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype, **layout))

    bf16, flat = torch.bfloat16, param(20).detach()
    frozen = nn.Parameter(torch.ones(3, dtype=torch.int8, device=device), requires_grad=False)
    return [
        {"params": [param(300, 301), param(), param(0), frozen, param(5, dtype=torch.float64)]},
        {"params": [nn.Parameter(flat[:10]), nn.Parameter(flat[10:])], "adam_w_mode": False},
        {"params": [param(33, dtype=torch.float16)], "maximize": True, "bias_correction": False},
        {"params": [param(999, dtype=bf16), param(7)], "master_weights": True, "amsgrad": True},
        {
            "params": [param(4, 3, 5, 5, dtype=bf16, memory_format=torch.channels_last)],
            "stochastic_rounding": True,
        },
    ]


def give_gradients(step, *optimizers):
    """Each parameter misses every third step."""
    for number, twins in enumerate(zip(*map(params_of, optimizers), strict=True)):
        if twins[0].requires_grad:
            grad = torch.randn_like(twins[0])
            for param in twins:
                param.grad = grad.clone() if (number + step) % 3 else None


def assert_in_step(worker, plain):
    assert_same_bits(params_of(worker), params_of(plain))
    states = [optimizer.state_dict()["state"] for optimizer in (worker, plain)]
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


def test_equals_fused_adam_through_queued_submits_new_groups_and_checkpoints():
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 5.0}
    plain = FusedAdam(varied_groups("cpu"), **options)
    with AdamWorker(varied_groups("cpu"), cores=CORES, **options) as worker:
        both = (worker, plain)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in both]

        def train(steps):
            for step in range(steps):  # with no wait in between
                give_gradients(step, *both)
                worker.submit()
                worker.zero_grad(set_to_none=False)  # it has taken a copy
                plain.step()
                for scheduler in schedulers:
                    scheduler.step()
            assert worker.wait()
            assert_in_step(*both)

        worker.submit()  # no gradients, so nothing happens
        train(5)
        assert_same_bits(worker.last_grad_norm, plain.last_grad_norm)
        assert pinned_cores(worker.pid) == [[core] for core in CORES]

        with torch.no_grad():  # as model.load_state_dict does
            for param in params_of(worker) + params_of(plain):
                param.fill_(2)
        train(2)

        theirs, ours = through_a_file(plain.state_dict()), through_a_file(worker.state_dict())
        worker.load_state_dict(theirs)
        plain.load_state_dict(ours)
        train(2)

        schedulers.clear()
        for each in both:
            each.add_param_group({"params": [nn.Parameter(torch.ones(4))]})
        train(3)

        give_gradients(0, *both)
        worker.submit()
        plain.step()
        pid = worker.pid
    assert_in_step(*both)  # leaving the block waited
    assert_in_step(copy.deepcopy(worker), plain)
    assert has_ended(pid) and worker.pid is None
    with pytest.raises(RuntimeError, match="closed"):
        worker.submit()


def test_step_applies_each_gradient_one_update_late_under_a_grad_scaler(device):
    model = nn.Linear(8, 3, device=device)
    twin, data = copy.deepcopy(model), torch.randn(6, 4, 8, device=device)
    plain = torch.optim.AdamW(twin.parameters(), lr=0.1, weight_decay=0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    late = None
    groups = [{"params": [param]} for param in model.parameters()]
    with AdamWorker(groups, lr=0.1, weight_decay=0.1) as worker:
        for step, batch in enumerate(data):
            overflow = math.inf if step == 3 else 1
            scaler.scale(model(batch).square().mean() * overflow).backward()
            scaler.step(worker)
            scaler.update()
            worker.zero_grad()

            grads = torch.autograd.grad(twin(batch).square().mean(), list(twin.parameters()))
            if late:
                twin.weight.grad, twin.bias.grad = late
                plain.step()
            late = None if step == 3 else grads
            torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert scaler.get_scale() == 512
    assert worker.state[model.weight]["step"] == 5


@pytest.fixture(scope="module")
def running():
    params = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    with AdamWorker(params, lr=0.1) as worker:
        yield worker


@pytest.fixture
def worker(running):
    """Idle, on two parameters of 1 with gradients of 1: each update takes 0.1 off."""
    running.param_groups[0]["lr"] = 0.1
    for param in params_of(running):
        param.grad = torch.ones(3)
    running.submit()
    running.wait()
    for param in params_of(running):
        nn.init.ones_(param)
    return running


def assert_weights(worker, *values):
    torch.testing.assert_close(params_of(worker), [torch.full((3,), value) for value in values])


def test_a_timeout_and_ctrl_c_lose_nothing(worker):
    with paused(worker.pid):
        worker.submit()
        worker.submit()
        assert not worker.wait(timeout=0.01)
        with ended_by_ctrl_c():
            worker.wait()
        with ended_by_ctrl_c():
            worker.submit()  # both slots are taken
        assert_weights(worker, 1.0, 1.0)
    assert worker.wait()
    assert_weights(worker, 0.8, 0.8)


def test_ctrl_c_at_a_terminal_does_not_reach_the_process(worker):
    assert os.getpgid(worker.pid) != os.getpgid(0)


def test_saving_waits_for_the_update(worker):
    worker.submit()
    with pytest.raises(RuntimeError, match=r"call wait\(\) before copying"):
        copy.deepcopy(worker)
    worker.state_dict()
    assert_weights(worker, 0.9, 0.9)


def test_a_model_that_is_loaded_after_the_optimizer_gets_its_last_update_too(worker):
    worker.submit()
    resumed = FusedAdam([nn.Parameter(torch.zeros(3)) for _ in range(2)])
    resumed.load_state_dict(through_a_file(worker.state_dict()))
    for param in params_of(resumed):
        nn.init.ones_(param)
    resumed.step()
    assert_weights(resumed, 0.9, 0.9)


def test_a_busy_parameter_that_changes_its_place(worker):
    params_of(worker)[1].grad = None
    worker.submit()
    worker.param_groups[0]["params"].reverse()
    worker.submit()
    worker.wait()
    assert_weights(worker, 1.0, 0.8)


def test_states_that_change_places_as_aliases(worker):
    first, second = params_of(worker)
    worker.state[first]["step"].fill_(1000)
    worker.state[second]["step"].fill_(2000)
    counts = [worker.state[param]["step"].detach() for param in (second, first)]
    worker.state[first]["step"], worker.state[second]["step"] = counts
    worker.submit()
    worker.wait()
    assert [worker.state.pop(param)["step"] for param in (first, second)] == [2001, 1001]


@pytest.mark.parametrize(("found", "expected"), [(1.0, 0.9), (0.9, 0.9), (5.0, 5.0)])
def test_a_model_that_was_saved_first_gets_its_last_update_on_loading(worker, found, expected):
    worker.submit()
    saved = through_a_file(worker.state_dict())
    resumed = FusedAdam([nn.Parameter(torch.full((3,), found)) for _ in range(2)])
    resumed.load_state_dict(saved)
    assert_weights(resumed, expected, expected)
    for optimizer in (worker, resumed):
        assert optimizer.state_dict()["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_extra_bits_become_masters_beside_the_late_weight_that_they_belong_to():
    earlier = torch.linspace(1, 2, 300).bfloat16()
    model, resumed_model = (nn.ParameterList([earlier.clone()]) for _ in range(2))
    with AdamWorker(model.parameters(), lr=0.1, extra_weight_bits=16) as worker:
        model[0].grad = torch.ones_like(earlier)
        worker.submit()
        saved = through_a_file(worker.state_dict())
    resumed = FusedAdam(resumed_model.parameters(), master_weights=True, keep_options=True)
    resumed.load_state_dict(saved)
    masters = resumed.fp32_state_dict(resumed_model)["0"]
    torch.testing.assert_close(masters.double(), earlier.double() - 0.1, rtol=0, atol=1e-6)


def test_an_edit_through_data_counts(worker):
    worker.submit()
    worker.wait()
    params_of(worker)[0].data.fill_(3)
    worker.submit()
    worker.wait()
    assert_weights(worker, 2.9, 0.8)


def test_a_parameter_that_is_replaced_by_one_of_equal_version(worker):
    params = worker.param_groups[0]["params"]
    old, new = params[0], nn.Parameter(torch.full((3,), 7.0))
    while new._version < old._version:
        torch.autograd.graph.increment_version(new)
    params[0], new.grad = new, torch.ones(3)
    kept = worker.state.pop(old)
    before = copy.deepcopy(kept)
    worker.submit()
    worker.wait()
    assert_weights(worker, 6.9, 0.9)
    assert worker.state[new]["step"] == 1
    assert_same_bits(kept, before)


@pytest.mark.parametrize("apart", [False, True])
def test_two_parameters_on_one_storage_are_refused(apart):
    first = nn.Parameter(torch.ones(3))
    second = nn.Parameter(first.detach())
    first.grad, second.grad = torch.ones(3), torch.zeros(3)
    worker = AdamWorker([{"params": [first]}, {"params": [second]}] if apart else [first, second])
    with pytest.raises(ValueError, match="expected memory of its own"):
        worker.submit()
    assert first.tolist() == [1] * 3


def test_a_distributed_checkpoint_of_a_new_worker():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = nn.Linear(2, 1)
    twin = copy.deepcopy(model)
    with AdamWorker(model.parameters()) as worker:
        ours = get_state_dict(model, worker)
    theirs = get_state_dict(twin, FusedAdam(twin.parameters()))
    assert_same_bits([ours[0], ours[1]["state"]], [theirs[0], theirs[1]["state"]])


def test_new_groups_leave_no_old_mapping_behind():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:adam_worker ")

    gc.collect()
    idle, before = nn.Parameter(torch.ones(3)), mappings()
    idle.grad = torch.ones(3)
    with AdamWorker([idle], lr=0.1) as worker:
        worker.submit()
        idle.grad = None
        for _ in range(6):
            worker.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
            worker.submit()
        assert mappings() == before + 1
    torch.testing.assert_close(worker.state[idle]["exp_avg"], torch.full((3,), 0.1))


def test_a_worker_that_is_killed_while_idle_leaves_a_state_that_can_be_saved():
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    worker = AdamWorker([param], lr=0.1)
    worker.submit()
    worker.wait()
    os.kill(worker.pid, signal.SIGKILL)
    eventually(lambda: has_ended(worker.pid))
    worker.submit()
    with pytest.raises(RuntimeError, match="has died"):
        worker.wait()
    with pytest.warns(UserWarning, match="the state is that of its last update"):
        assert worker.state_dict()["state"][0]["step"] == 1
    assert_weights(worker, 0.9)


def test_it_takes_no_swap_dir(tmp_path):
    with pytest.raises(ValueError, match="AdamWorker: swap_dir: expected None"):
        AdamWorker([nn.Parameter(torch.ones(1))], swap_dir=tmp_path)


def test_an_edit_during_an_update_is_reported_and_kept(worker):
    worker.submit()
    nn.init.constant_(params_of(worker)[1], 5)
    with pytest.raises(RuntimeError, match="parameter 1 was changed while an update"):
        worker.wait()
    worker.submit()
    assert worker.wait()
    assert_weights(worker, 0.8, 4.9)


@pytest.mark.parametrize("outstanding", [False, True])
def test_state_that_was_sent_to_another_process_stays_current(worker, outstanding):
    sent = worker.state_dict()["state"][0]
    count = sent["step"].item()
    if outstanding:  # a multiprocessing queue pickles in a thread, a little after put()
        with paused(worker.pid):
            worker.submit()
            sent["step"].share_memory_()
    else:
        sent["step"].share_memory_()  # as pickling for such a queue does
        worker.submit()
    for updates in (1, 2):
        assert worker.wait()
        assert worker.state_dict()["state"][0]["step"] == count + updates
        worker.submit()
    assert worker.wait()


def test_a_wait_between_forward_and_backward_is_noticed(worker):
    worker.submit()
    loss = params_of(worker)[0].square().sum()
    worker.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_step_takes_a_closure_and_stays_eager_under_compile(worker, fresh_compiler):
    assert torch.compile(worker.step, backend="eager")(lambda: 7) == 7
    assert worker.wait()
    assert_weights(worker, 0.9, 0.9)


def test_bad_input_submits_nothing(worker):
    with pytest.raises(ValueError, match="AdamWorker: timeout: expected a number >= 0"):
        worker.wait(-1)
    worker.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="AdamWorker: lr"):
        worker.submit()
    worker.param_groups[0]["lr"] = 0.1
    params_of(worker)[1].grad = torch.ones(3).to_sparse()
    with pytest.raises(ValueError, match=r"param_groups\[0\]: grads\[1\]: expected a dense"):
        worker.submit()
    assert worker.wait()
    assert_weights(worker, 1.0, 1.0)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_fork_can_neither_use_nor_end_the_worker(worker):
    def child():
        for misuse in (worker.submit, worker.close):
            with pytest.raises(RuntimeError, match="forked"):
                misuse()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
    worker.submit()
    assert worker.wait()
    assert_weights(worker, 0.9, 0.9)


@pytest.mark.parametrize("cores", [[], [-1], [8000], [0.5], 1, "0"])
def test_bad_cores(cores):
    with pytest.raises(ValueError, match="AdamWorker: cores"):
        AdamWorker([nn.Parameter(torch.ones(1))], cores=cores)


def test_a_killed_worker_raises_and_a_checkpoint_replaces_it():
    param = nn.Parameter(torch.ones(8_000_000))
    param.grad = torch.ones_like(param)
    with AdamWorker([param], lr=0.1) as worker:
        saved = worker.state_dict()
        worker.submit()
        os.kill(worker.pid, signal.SIGKILL)  # while it starts
        with pytest.raises(RuntimeError, match="has died"):
            worker.wait()

        worker.load_state_dict(saved)
        worker.submit()
        assert worker.wait()
        moment = worker.state[param]["exp_avg"]
        with paused(worker.pid):
            worker.submit()
            worker.submit()
        eventually(lambda: moment[0] > 0.15)
        os.kill(worker.pid, signal.SIGKILL)  # in mid-step, unless this process was held up
        with contextlib.suppress(RuntimeError):
            worker.wait()
            worker.submit()
        weights = param.detach().clone()
        for call in (worker.wait, worker.step, worker.close):
            with pytest.raises(RuntimeError, match="has died") as death:
                call()
        if "half done" in str(death.value):
            with pytest.raises(RuntimeError, match="half done"):
                worker.state_dict()
    assert_same_bits(param.detach(), weights)
    assert weights.unique().numel() == 1  # no half-done update has reached the model


def test_an_exception_in_the_block_leaves_a_state_that_can_be_saved(monkeypatch):
    monkeypatch.setattr("torchops_ds.zenflow._adam_worker._GRACE_SECONDS", PATIENCE)
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    with pytest.raises(KeyboardInterrupt), AdamWorker([param], lr=0.1) as worker:
        worker.submit()
        raise KeyboardInterrupt
    assert_weights(worker, 0.9)
    assert worker.state_dict()["state"][0]["step"] == 1


def test_a_dropped_worker_ends_its_process():
    worker = AdamWorker([nn.Parameter(torch.ones(1))]).__enter__()
    pid = worker.pid
    del worker
    assert has_ended(pid)


TRAINER = """
import time, torch
from torchops_ds.zenflow import AdamWorker
param = torch.nn.Parameter(torch.ones(1_000_000))
param.grad = torch.ones_like(param)
worker = AdamWorker([param])
worker.submit()
worker.wait()
print(worker.pid, flush=True)
while True:
    worker.submit()
"""


def test_the_process_exits_when_its_trainer_is_killed():
    with subprocess.Popen([sys.executable, "-c", TRAINER], cwd=ROOT, stdout=subprocess.PIPE) as run:
        try:
            pid = int(run.stdout.readline())
            assert not has_ended(pid)
        finally:
            run.kill()
    eventually(lambda: has_ended(pid))


@pytest.mark.slow
def test_the_example_lowers_the_loss():
    output = run_python("examples/overlapped_step.py", "--steps", 12, "--width", 64).stdout
    rows = [line.split() for line in output.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["FusedAdam", "AdamWorker"]
    assert all(float(row[2]) < float(row[1]) for row in rows)


def test_it_starts_on_a_python_without_memfd_create(monkeypatch):
    """As conda-forge's is, which was built against an older C library."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    with AdamWorker([param], lr=0.5) as worker:
        worker.submit()
    assert param.tolist() == pytest.approx([0.5, 0.5])
