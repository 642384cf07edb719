"""SwappedAdam's files, and what it does when something goes wrong."""

import copy
import errno
import gc
import os
import resource
import signal

import pytest
import torch

from tests.swap.support import io_threads, limit, open_files, run_program
from tests.swap.twins import SMALLEST, Twins, mixed_params
from torchops_ds._stores.windows import Piece
from torchops_ds.optim import SwappedAdam


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_files_and_threads_go(disk, how):
    gc.collect()
    threads, twins, neighbour = io_threads(), Twins(disk), Twins(disk)
    for _ in range(2):
        twins.step()
        neighbour.step()
    assert len(list(disk.iterdir())) == 2
    if how == "drop":
        del twins
    else:
        twins.swapped.close() if how == "close" else twins.swapped.__exit__(None, None, None)
        for call in (twins.swapped.step, twins.swapped.state_dict):
            with pytest.raises(ValueError, match="SwappedAdam: expected an open optimizer"):
                call()
        with pytest.raises(ValueError, match="expected an open optimizer"):
            twins.swapped.load_state_dict(twins.fused.state_dict())
        twins.swapped.close()
    gc.collect()
    assert len(list(disk.iterdir())) == 1
    neighbour.step()
    neighbour.swapped.close()
    assert not list(disk.iterdir()) and not open_files(disk) and io_threads() <= threads


def test_a_removed_file_does_no_harm(disk):
    twins = Twins(disk)
    twins.step()
    next(disk.iterdir()).unlink()
    twins.step()
    twins.swapped.close()


def test_a_small_disk_fails_in_the_constructor(disk):
    with pytest.raises(OSError, match=f"needs {8 << 50} bytes") as caught:
        SwappedAdam([torch.nn.Parameter(torch.empty(1 << 50, device="meta"))], swap_dir=disk)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(disk))
    with limit(resource.RLIMIT_FSIZE, 64 << 10), pytest.raises(OSError) as caught:
        SwappedAdam(mixed_params(), swap_dir=disk)
    assert caught.value.errno == errno.EFBIG and caught.value.filename.startswith(str(disk))
    assert not list(disk.iterdir()) and not open_files(disk)


def test_no_room_for_a_later_group_changes_nothing(disk):
    def grow(optimizer, params):
        params.append(torch.nn.Parameter(torch.ones(1 << 20)))
        optimizer.add_param_group({"params": params[-1]})

    twins = Twins(disk)
    twins.step()
    twins.each(grow)
    twins.give_gradients()
    with limit(resource.RLIMIT_FSIZE, 4 << 20), pytest.raises(OSError, match="too large"):
        twins.swapped.step()
    torch.testing.assert_close(twins.params, twins.fused_params, rtol=0, atol=0)
    twins.step()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fault", [errno.EFBIG, errno.ENODATA], ids=errno.errorcode.get)
def test_after_a_failed_step_only_a_checkpoint_helps(disk, fresh_compiler, fault, compiled):
    twins = Twins(disk, lambda: mixed_params()[:3])
    step = twins.swapped.step
    if compiled:
        step = torch.compile(step, backend="aot_eager", fullgraph=True)
    twins.step(swapped_step=step)
    live, (file,) = twins.swapped.state_dict(), disk.iterdir()
    if fault == errno.ENODATA:
        os.truncate(file, 200_000)
        with pytest.raises(OSError, match="got 200000"):
            twins.swapped.state_dict()
    with limit(resource.RLIMIT_FSIZE, 100_000 if fault == errno.EFBIG else 1 << 40):  # noqa: SIM117
        with pytest.raises(OSError) as caught:
            step()
    assert (caught.value.errno, caught.value.filename) == (fault, str(file))
    for call in (step, twins.swapped.state_dict, lambda: copy.deepcopy(twins.swapped)):
        with pytest.raises((RuntimeError, OSError), match=r"Load a checkpoint|got 200000"):
            call()
    with pytest.raises(ValueError, match="the live state"):
        twins.swapped.load_state_dict(live)

    for ours, theirs in zip(twins.params, twins.fused_params, strict=True):
        ours.data.copy_(theirs)
    twins.swapped.load_state_dict(twins.fused.state_dict())
    assert not file.exists()
    twins.step(swapped_step=step)


def test_a_bad_tensor_last_in_the_list_changes_nothing(disk):
    twins = Twins(disk, lambda: mixed_params()[:4])
    twins.step()
    twins.give_gradients(without={0, 1})
    twins.params[3].grad = twins.params[3].grad.to_sparse()
    with pytest.raises(ValueError, match=r"grads\[1\]: expected a dense tensor"):
        twins.swapped.step()
    twins.params[3].grad = torch.ones_like(twins.params[3])
    twins.params[3].grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"grads\[1\]: expected a storage"):
        twins.swapped.step()
    twins.give_gradients()
    state = twins.swapped.state[twins.params[3]]
    good = state["exp_avg"]
    for state["exp_avg"] in (torch.zeros(3), good.int()):
        with pytest.raises(ValueError, match=r"exp_avgs\[1\]: expected"):
            twins.swapped.step()
    state["exp_avg"] = good
    twins.check()
    twins.step()


@pytest.mark.parametrize(
    "arguments",
    [{"swap_dir": None}, {"swap_dir": "a\0"}, {"buffer_bytes": SMALLEST - 1}, {"lr": -1}],
    ids=str,
)
def test_bad_arguments(disk, arguments):
    with pytest.raises(ValueError, match=f"SwappedAdam: {next(iter(arguments))}: expected"):
        SwappedAdam(mixed_params(), **{"swap_dir": disk / "new", **arguments})
    assert not list(disk.iterdir())


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_step_unless_pressed_twice(disk, monkeypatch, presses):
    twins, left, state = Twins(disk), [presses], Piece.in_buffer

    def press_and_go_on(piece, buffer):
        if piece.operands.position and left[0]:
            left[0] -= 1
            with pytest.raises(RuntimeError, match="during a step"):
                twins.swapped.load_state_dict(twins.fused.state_dict())
            signal.raise_signal(signal.SIGINT)
        return state(piece, buffer)

    twins.step()
    twins.give_gradients(without=range(2, 7))
    twins.fused.step()
    monkeypatch.setattr(Piece, "in_buffer", press_and_go_on)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            twins.swapped.step()
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    if presses == 1:
        twins.check()
    else:
        with pytest.raises(RuntimeError, match="did not end"):
            twins.swapped.step()


def test_fork_kill_and_exit(disk):
    (disk / "mine.swap").write_text("not an optimizer's")
    run_program(
        """
        import os, signal, sys, pytest, torch
        from torchops_ds.optim import SwappedAdam

        torch.set_num_threads(1)
        param = torch.nn.Parameter(torch.ones(9))
        param.grad = torch.ones(9)
        parent = SwappedAdam([param], swap_dir=".")
        parent.step()
        if os.fork() == 0:
            for call in (parent.step, parent.state_dict):
                with pytest.raises(RuntimeError, match="after fork"):
                    call()
            sys.exit(0)
        assert os.wait()[1] == 0 and len(os.listdir()) == 2
        if os.fork() == 0:
            child = SwappedAdam([param], swap_dir=".")
            child.step()
            os.kill(os.getpid(), signal.SIGKILL)
        assert os.wait()[1] == signal.SIGKILL
        with_abandoned = set(os.listdir())
        later = SwappedAdam([param], swap_dir=".")
        assert len(with_abandoned) == 3 and len(with_abandoned - set(os.listdir())) == 1
        os.chdir("/")
        parent.step()
        assert torch.allclose(parent.state[param]["exp_avg"], torch.tensor(0.19))
        """,
        disk,
    )
    assert [file.name for file in disk.iterdir()] == ["mine.swap"]
