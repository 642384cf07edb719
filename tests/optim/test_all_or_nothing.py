"""A step or a load happens whole or not at all: with bad input, Ctrl-C, threads, inference mode."""

import contextlib
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchops_ds
from tests.support.process import run_python
from tests.support.steps import assert_same_bits
from tests.support.training import (
    OPTIMIZERS,
    build,
    each_optimizer,
    ones,
    params_of,
    snapshot,
    state_names,
    through_a_file,
    train,
)
from torchops_ds.optim import FusedAdam


def _wide_gradient(param, state, group):
    param.grad.data = param.grad.double()


def _expanded(param, state, group):
    param.data = param.data[:1].expand(param.shape)


def _last_state(spoil):
    def fault(param, state, group):
        *_, name = state
        state[name] = spoil(state[name])

    return fault


FAULTS = {
    "freed parameter": lambda param, state, group: param.untyped_storage().resize_(0),
    "freed gradient": lambda param, state, group: param.grad.untyped_storage().resize_(0),
    "expanded parameter": _expanded,
    "float64 gradient": _wide_gradient,
    "its own gradient": lambda param, state, group: setattr(param, "grad", param.detach()),
    "sparse gradient": lambda param, state, group: setattr(param, "grad", param.grad.to_sparse()),
    "integer step": lambda param, state, group: state.update(step=state["step"].long()),
    "short moment": _last_state(lambda x: x[:2]),
    "integer moment": _last_state(torch.Tensor.int),
    "listed twice": lambda param, state, group: group["params"].append(param),
    "negative lr": lambda param, state, group: group.update(lr=-1),
    "tensor lr": lambda param, state, group: group.update(lr=torch.tensor(-1.0)),
}


def reports(optimizer):
    ratios = getattr(optimizer, "get_lamb_coeffs", list)()
    return [optimizer.last_grad_norm, optimizer.skipped_steps, ratios]


def assert_refused_whole(optimizer, fault, place, error=ValueError, words="expected"):
    """Of two groups with two parameters each, the one at `place` has the fault."""
    group = optimizer.param_groups[place // 2]
    others = [index for index in range(4) if index != place]
    params = params_of(optimizer)

    def observed():
        states = [{"p": params[i], **optimizer.state[params[i]]} for i in others]
        return [[{k: v.detach().clone() for k, v in s.items()} for s in states], reports(optimizer)]

    for param in params:
        param.grad = torch.full_like(param, 3)
    before = observed()
    FAULTS[fault](params[place], optimizer.state[params[place]], group)
    with pytest.raises(error, match=words):
        optimizer.step()
    assert_same_bits(observed(), before)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_group(device, any_class, fault):
    optimizer = build(any_class, "float32", device, max_grad_norm=1)
    if hasattr(optimizer, "submit") and device.type != "cpu" and fault.endswith(("step", "moment")):
        fault = "negative lr"  # that state is on the host, and is converted as it is shared
    if hasattr(optimizer, "submit"):  # a state, without waiting for a process to start
        optimizer.load_state_dict(
            train(build(FusedAdam, "float32", device, max_grad_norm=1), [0]).state_dict()
        )
    else:
        train(optimizer, [0])
    assert_refused_whole(optimizer, fault, 2)


@each_optimizer
@pytest.mark.parametrize("fault", ["expanded parameter", "integer step"])
def test_a_fault_in_the_first_group_leaves_the_reports_too(back_end, make, fault):
    assert_refused_whole(train(build(make, "masters", back_end), [0]), fault, 1)


@pytest.mark.parametrize(
    "fault", ["freed parameter", "freed gradient", "tensor lr", "integer step"]
)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_fault_that_comes_after_compiling(fault, backend, fresh_compiler):
    """No guard sees a storage or a tensor's value."""
    optimizer = build(FusedAdam, "float32", "cpu")
    optimizer.param_groups[1]["lr"] = torch.tensor(0.1)
    optimizer.step = torch.compile(optimizer.step, fullgraph=True, backend=backend)
    # aot_eager copies what an op writes, and so is the first to miss a storage.
    copied = (fault, backend) == ("freed parameter", "aot_eager")
    words = "expected|out of bounds" if copied else "expected"
    assert_refused_whole(train(optimizer, [0, 1]), fault, 2, Exception, words)


def test_a_bad_seed_in_the_last_group():
    optimizer = train(build(FusedAdam, "stochastic", "cpu"), [0])
    optimizer.param_groups[1]["rounding_seed"], before = 0.5, snapshot(optimizer)
    with pytest.raises(ValueError, match=r"rounding_seed: expected an int or None, got 0\.5"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def interrupted_at(line, work):
    """Whether `work` came to that many lines of this package and torch.optim, each counted once."""
    folders, seen = (torchops_ds.__path__[0], torch.optim.__path__[0]), set()

    def trace(frame, event, _):
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) > line:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folders) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            work()
    finally:
        sys.settrace(before)
    return len(seen) > line  # also if a finalizer has swallowed the interrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_of_a_load(any_class):
    def described(saved):
        return saved["param_groups"], {
            k: [v.tolist() for v in s.values()] for k, s in saved["state"].items()
        }

    def checkpoint(value):
        state = dict.fromkeys(state_names(optimizer), torch.full((5,), value))
        group = {**optimizer.state_dict()["param_groups"][0], "lr": value}
        optimizer.load_state_dict({"state": {0: {"step": value, **state}}, "param_groups": [group]})
        return through_a_file(optimizer)

    optimizer = any_class(ones("cpu"))
    new, old, outcomes = checkpoint(2.0), checkpoint(1.0), []
    for line in itertools.count():
        optimizer.load_state_dict(old)
        if not interrupted_at(line, lambda: optimizer.load_state_dict(new)):
            break
        outcomes.append([described(old), described(new)].index(described(optimizer.state_dict())))
    assert len(outcomes) > 100 and set(outcomes) == {0, 1}


def test_threads_step_one_after_the_other(device, any_class):
    shared, alone = (any_class(ones(device, size=100_000), max_grad_norm=1) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(shared.step) for _ in range(40)]:
            future.result()
    for _ in range(40):
        alone.step()
    assert_same_bits(snapshot(shared), snapshot(alone))


def test_what_begins_in_inference_mode_goes_on_outside(device, any_class):
    params = ones(device, 2, torch.bfloat16)
    options = {"lr": 0.1, "master_weights": True, "max_grad_norm": 1}
    with torch.inference_mode():
        optimizer = any_class(params[:1], **options)
        optimizer.add_param_group({"params": params[1:]})
        optimizer.step()
    optimizer.step()
    assert not any(value.is_inference() for value in optimizer.state[params[0]].values())
    if not hasattr(optimizer, "submit"):  # each load starts a process
        with torch.inference_mode():
            optimizer.load_state_dict(through_a_file(optimizer))
        assert not any(value.is_inference() for value in optimizer.state[params[0]].values())
    optimizer.step()
    assert [state["step"] for state in snapshot(optimizer)] == [3, 3] and (params[1] < 1).all()
    assert optimizer.last_grad_norm.item() == pytest.approx(10**0.5)


def test_a_child_that_was_forked_during_a_step_can_step():
    program = """
import os, signal, threading, torch
from torchops_ds.optim import FusedAdam

class Slow(FusedAdam):
    def _loss_scaling(self):
        if os.getpid() == parent:
            inside.set(), forked.wait()
        return {}

torch.set_num_threads(1)
parent, inside, forked, param = os.getpid(), threading.Event(), threading.Event(), torch.ones(1)
param.grad, optimizer = torch.ones(1), Slow([param], lr=0.5)
threading.Thread(target=optimizer.step).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    optimizer.step()
    os._exit(round(10 * param.item()))
forked.set()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", program, timeout=60).stdout == "5\n"


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn])
def test_a_parameter_of_another_dtype_is_refused_by_name(any_class, dtype):
    param = torch.ones(2, 2).to(dtype)
    param.grad = param.clone()
    with pytest.raises(ValueError, match=r"params\[0\]: expected float32"):
        any_class([param]).step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_one_ctrl_c_between_two_ops_lets_the_step_end(request, kind):
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt_once(frame, event, _):
        if event == "return" and frame.f_code.co_name in ("call_op", "_step_piece", "_is_accepted"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    ours, twin = (train(build(kind, "float32", "cpu"), [0]) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt_once)
        try:
            train(ours, [1])
        finally:
            sys.setprofile(None)
    assert ours.state_dict()["state"]
    assert_same_bits(snapshot(ours), snapshot(train(twin, [1])))
