"""What users stored with a release opens whole, and goes on to the same bits."""

import functools
import warnings
from pathlib import Path

import pytest
import torch

from tests.distributed.conftest import one_rank, two_ranks  # noqa: F401
from tests.support.steps import assert_same_bits
from torchops_ds.swap import Queue

from . import runs

RELEASE = Path(__file__).parent / "a694c39"

# Each worker takes seconds to start.
QUICK_WORKER_MODES = ("masters, stochastic state",)
CASES = [
    pytest.param(name, mode, marks=[pytest.mark.slow] if slow else [])
    for name in runs.CLASSES
    for mode in runs.MODES
    for slow in [name == "AdamWorker" and mode not in QUICK_WORKER_MODES]
]


@functools.cache
def recorded(name):
    return torch.load(RELEASE / f"{name}.pt")


def assert_same_outcome(actual, expected):
    """No group has a key more, either: `dcp.load` would miss it in older checkpoints."""
    assert actual["optimizer"].keys() == expected["optimizer"].keys()
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert_same_bits(actual["optimizer"]["state"], expected["optimizer"]["state"])
    assert_same_bits(actual["weights"], expected["weights"])


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_the_same_program_writes_the_same_checkpoint(name, mode, tmp_path):
    params = [torch.nn.Parameter(weight) for weight in runs.fresh_weights(mode)]
    with runs.opened(name, params, mode, tmp_path) as optimizer:
        runs.train(optimizer, mode, runs.BEFORE)
        assert_same_outcome(runs.outcome(optimizer), recorded(name)[mode]["saved"])


@pytest.mark.parametrize("mode", runs.MODES)
@pytest.mark.parametrize("name", runs.CLASSES)
def test_a_checkpoint_opens_whole_and_quietly(name, mode, tmp_path):
    saved = recorded(name)[mode]["saved"]
    params = [torch.nn.Parameter(weight.clone()) for weight in saved["weights"]]
    with runs.opened(name, params, mode, tmp_path) as optimizer, warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(saved["optimizer"])
        assert_same_outcome(runs.outcome(optimizer), saved)


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_checkpoint_brings_its_options_and_goes_on_to_the_same_bits(name, mode, tmp_path):
    saved, after = recorded(name)[mode].values()
    params = [torch.nn.Parameter(weight.clone()) for weight in saved["weights"]]
    with runs.opened(name, params, None, tmp_path) as optimizer:
        optimizer.load_state_dict(saved["optimizer"])
        runs.train(optimizer, mode, runs.AFTER)
        assert_same_outcome(runs.outcome(optimizer), after)


@pytest.mark.parametrize("name", runs.SHARDED)
def test_a_distributed_checkpoint(one_rank, two_ranks, name):  # noqa: F811
    folder = RELEASE / "two_ranks"
    expected = torch.load(folder / "outcomes.pt")[name]
    for ours in two_ranks.run(runs.resume_sharded, name, folder, True):
        assert_same_outcome(ours["saved"], expected["saved"])
        assert_same_outcome(ours["after"], expected["after"])
    (alone,) = one_rank.run(runs.resume_sharded, name, folder, False)
    assert_same_outcome(alone["saved"], expected["saved"])


def test_a_swap_file(tmp_path):
    with Queue() as queue:
        for offset, tensor in runs.swapped_tensors().items():
            read = torch.empty_like(tensor)
            torch.ops.deepspeed.swap_in(queue.token, read, str(RELEASE / "swap.bin"), offset)
            assert_same_bits(read, tensor)
            torch.ops.deepspeed.swap_out(queue.token, tensor, str(tmp_path / "swap.bin"), offset)
    assert (tmp_path / "swap.bin").read_bytes() == (RELEASE / "swap.bin").read_bytes()
