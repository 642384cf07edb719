"""Every rule from a file, and files that follow the state that is alive."""

import errno
import gc
import os
import resource
import sys
import weakref
from unittest import mock

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import MODES, OPTIMIZERS, each_mode, ones, snapshot, through_a_file
from tests.swap.support import MIB, limit, open_files, run_program
from tests.swap.twins import SMALLEST, Twins, mixed_params
from torchops_ds.optim import FusedAdam, FusedLamb, FusedSGD


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedSGD], ids=lambda kind: kind.__name__)
@each_mode
def test_every_rule_gives_the_bits_that_it_gives_in_memory(disk, device, kind, mode):
    dtype, options = MODES[mode]
    # A budget that LAMB's larger tensors fit only in part.
    twins = Twins(disk, lambda: mixed_params(dtype, device), 3 * SMALLEST, kind, **options)
    for without in ({1}, {3}, ()):
        twins.step(without)
    if kind is FusedLamb:
        assert twins.swapped.get_lamb_coeffs() == twins.fused.get_lamb_coeffs()


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_rule_from_a_file_in_one_graph(disk, fresh_compiler, kind):
    twins = Twins(disk, lambda: mixed_params()[:3], kind=kind, max_grad_norm=1)
    step = torch.compile(twins.swapped.step, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        twins.step(swapped_step=step)
    assert_same_bits(*(each._context.reports.of_params for each in twins.optimizers))


def test_the_state_follows_a_layer_that_is_cast(disk):
    twins = Twins(disk)
    twins.step()

    def cast(optimizer, params):
        params[3].data, params[3].grad = params[3].data.double(), None

    twins.each(cast)
    twins.step()
    state = twins.swapped.state[twins.params[3]]
    assert state["exp_avg"].dtype == torch.float64 and state["step"] == 2


def test_a_parameter_that_is_replaced_again_and_again_leaves_nothing(disk):
    params = ones("cpu", 3, size=5000)
    optimizer, replaced = FusedAdam(params, swap_dir=disk), []
    members = optimizer.param_groups[0]["params"]
    del params
    for size in range(5000, 4900, -1):
        optimizer.step()
        replaced.append(weakref.ref(members[1]))
        del optimizer.state[members[1]]
        (members[1],) = ones("cpu", size=size)
    optimizer.step()
    gc.collect()
    files = list(disk.iterdir())
    assert len(files) <= 3 and len(open_files(disk)) <= 12
    assert sum(file.stat().st_size for file in files) <= 2 * 3 * 2 * 20480
    assert not any(reference() for reference in replaced)
    assert optimizer.state[members[0]]["step"] == 101


def test_parameters_that_join_one_by_one_share_a_few_files(disk):
    twins = Twins(
        disk,
        lambda: [
            torch.nn.Parameter(torch.ones(130, 101)[: 130 if i == 2 else 1]) for i in range(60)
        ],
    )
    twins.step(without=range(1, 60))
    twins.swapped.load_state_dict(through_a_file(twins.swapped))
    for joined in range(2, 61):
        twins.give_gradients(without=range(joined, 60))
        for optimizer in twins.optimizers:
            optimizer.step()
        assert len(list(disk.iterdir())) <= 9 and len(open_files(disk)) <= 30
    twins.check()


def test_a_truncated_file_is_noticed_before_it_grows_again(disk):
    twins = Twins(disk)
    twins.step(without={4})
    os.truncate(next(disk.iterdir()), 0)
    twins.give_gradients()
    with pytest.raises(OSError, match="got 0"):
        twins.swapped.step()
    assert_same_bits(twins.params, twins.fused_params)


def test_the_work_of_a_step_is_linear_in_its_groups(disk):
    def lines_run(groups):
        optimizer = FusedAdam([{"params": [p]} for p in ones("cpu", groups)], swap_dir=disk)
        optimizer.step()
        count, before = 0, sys.gettrace()

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            optimizer.step()
        finally:
            sys.settrace(before)
        return count

    assert 5 < lines_run(300) / lines_run(30) <= 10


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_count_beyond_float32_is_refused_on_loading(disk, in_a_file):
    twins = Twins(disk)
    twins.step()
    saved = through_a_file(twins.fused)
    saved["state"][0]["step"] = 1e39
    with pytest.raises(ValueError, match="in float32, got 1e"):
        twins.optimizers[in_a_file].load_state_dict(saved)
    twins.step()


def test_running_out_of_descriptors_leaves_a_state_that_can_be_saved(disk):
    twins = Twins(disk)
    twins.step()
    twins.give_gradients()
    with limit(resource.RLIMIT_NOFILE, 0), pytest.raises(OSError) as caught:
        twins.swapped.step()
    assert caught.value.errno == errno.EMFILE
    twins.check()
    twins.step()


@pytest.mark.parametrize("control", [{"grad_scale": 0.0}, {"found_inf": [0.0, 0.0]}], ids=str)
def test_a_refused_control_leaves_a_state_that_can_be_saved(disk, control):
    twins = Twins(disk)
    twins.step()
    vars(twins.swapped).update({name: torch.tensor(value) for name, value in control.items()})
    with pytest.raises(ValueError, match=next(iter(control))):
        twins.swapped.step()
    twins.check()


def test_lamb_follows_a_parameter_that_is_appended_to_its_group(disk):
    def append(optimizer, params):
        params.append(torch.nn.Parameter(torch.ones(9)))
        optimizer.param_groups[1]["params"].append(params[-1])

    twins = Twins(disk, kind=FusedLamb)
    twins.step()
    twins.each(append)
    twins.step()
    assert twins.swapped.get_lamb_coeffs() == twins.fused.get_lamb_coeffs()


def test_the_live_state_stays_whole_when_it_is_loaded(disk):
    optimizer = FusedAdam(ones("cpu"), swap_dir=disk)
    optimizer.step()
    live = optimizer.state_dict()
    optimizer.load_state_dict(live)
    optimizer.step()
    assert_same_bits(live["state"], optimizer.state_dict()["state"])


def test_an_empty_array_before_one_of_another_dtype_can_be_saved(disk):
    params = [*ones("cpu", dtype=torch.float64, size=0), *ones("cpu")]
    optimizer = FusedAdam(params, swap_dir=disk)
    optimizer.step()
    assert_same_bits(through_a_file(optimizer)["state"], optimizer.state_dict()["state"])


def test_one_state_for_two_parameters_is_refused(disk):
    first, second = ones("cpu", 2)
    optimizer = FusedAdam([{"params": [first]}, {"params": [second]}], swap_dir=disk)
    optimizer.step()
    optimizer.state[second]["exp_avg"] = optimizer.state[first]["exp_avg"]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="memory of its own"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.slow
def test_resuming_from_a_mapped_checkpoint_stays_within_the_budget(disk):
    """As under the Trainer, whose `torch.load` takes no argument of ours."""
    optimizer = FusedAdam(ones("cpu", size=16 * MIB))
    optimizer.step()
    torch.save(optimizer.state_dict(), disk / "optimizer.pt")
    run_program(
        """
        import torch, torch.utils.serialization
        from tests.swap.support import MIB, status_kib
        from torchops_ds.optim import FusedAdam

        torch.utils.serialization.config.load.mmap = True
        param = torch.ones(16 * MIB, requires_grad=True)
        optimizer = FusedAdam([param], swap_dir=".", buffer_bytes=4 * MIB)
        optimizer.load_state_dict(optimizer.state_dict())
        before = status_kib("RssAnon")
        saved = torch.load("optimizer.pt", map_location="cpu", weights_only=True)
        optimizer.load_state_dict(saved)
        assert status_kib("RssAnon") - before < 16 * 1024
        assert torch.allclose(optimizer.state[param]["exp_avg"], torch.tensor(0.1))
        """,
        disk,
    )


def test_it_can_be_collected_under_a_tracer(tmp_path):
    from torch._subclasses import FakeTensorMode

    optimizer = FusedAdam([torch.ones(3, requires_grad=True)], swap_dir=tmp_path)
    with mock.patch("torch._subclasses.fake_tensor.render_call"), FakeTensorMode():
        del optimizer
    assert not list(tmp_path.iterdir())
