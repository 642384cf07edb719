"""Under each stack, a user gets the bytes that we promise and the run that the Trainer has."""

import contextlib

import pytest
import torch

from tests.distributed.ranks import Ranks
from tests.support.steps import assert_same_bits
from tests.support.training import SEVEN_BYTES

from . import stacks

OFFLOAD = {**SEVEN_BYTES, "cpu_offload": True, "offload_gradients": True, "buffer_bytes": 1 << 20}
# The activations of three tokens take about a tenth of a byte for each parameter.
ACTIVATIONS = 0.35


def _ranks(size):
    @pytest.fixture(scope="module")
    def fixture():
        with contextlib.closing(Ranks(size, "toyccl")) as ranks:
            yield ranks

    return fixture


one, two = _ranks(1), _ranks(2)


@pytest.fixture
def run(request, stack):
    return request.getfixturevalue("one" if stack == "one process" else "two").run


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("stack", "options", "settings", "promised"),
    [
        ("one process", SEVEN_BYTES, {"dtype": torch.float32}, 7.02),
        ("DDP", SEVEN_BYTES, {}, 7.02),
        ("DDP that rebuilds its buckets", SEVEN_BYTES, {"dtype": torch.float32}, 7.02),
        ("FSDP2", SEVEN_BYTES, {}, 7.02),
        ("FSDP2", OFFLOAD, {"dtype": torch.float32}, 2),
        ("FSDP2 on the host", SEVEN_BYTES, {}, 0),
        ("one process", SEVEN_BYTES, {"library": "SFT"}, 7.02),
        slow("DDP", SEVEN_BYTES, {"gradient_accumulation_steps": 1}, 7.02),
        slow("DDP", OFFLOAD, {}, 4),
        slow("DDP", SEVEN_BYTES, {"library": "SFT"}, 7.02),
        slow("FSDP2", SEVEN_BYTES, {"library": "SFT"}, 7.02),
    ],
)
def test_the_bytes_on_the_device(run, stack, options, settings, promised):
    for measured, explained in run(stacks.bytes_a_parameter, stack, options, **settings):
        assert explained == pytest.approx(promised, abs=0.02)
        assert promised - 0.1 <= measured <= promised + ACTIVATIONS


@pytest.mark.parametrize("stack", ["one process"])
def test_dpo_adds_2_bytes_for_its_reference_model(run, stack):
    ((measured, explained),) = run(stacks.bytes_a_parameter, stack, SEVEN_BYTES, library="DPO")
    assert explained == pytest.approx(7.02, abs=0.02) and 9 <= measured <= 9 + ACTIVATIONS


def assert_moved_alike(ours, theirs):
    start = stacks.llama(2, torch.float32).state_dict()
    error, moved = (
        torch.cat([(theirs["weights"][name] - other[name]).flatten() for name in start]).norm()
        for other in (ours["weights"], start)
    )
    assert error < 0.15 * moved


@pytest.mark.parametrize(
    ("stack", "library"),
    [
        *((stack, "Trainer") for stack in stacks.STACKS if stack != "FSDP2 on the host"),
        slow("one process", "SFT"),
        slow("one process", "DPO"),
    ],
)
def test_the_weights_move_as_under_the_trainers_own_float32_adamw(run, stack, library):
    settings = {"dtype": torch.float32, "library": library}
    ours, theirs = (run(stacks.train, stack, each, **settings) for each in (SEVEN_BYTES, None))
    assert_same_bits(ours[0]["weights"], ours[-1]["weights"])
    assert_moved_alike(ours[0], theirs[0])


@pytest.mark.parametrize("stack", ["FSDP2 on the host"])
def test_with_the_weights_on_the_host_they_are_pinned_and_move_alike(run, stack):
    settings = {"dtype": torch.float32}
    ours = run(stacks.train, stack, SEVEN_BYTES, **settings)[0]
    assert_moved_alike(ours, run(stacks.train, "FSDP2", None, **settings)[0])
    assert ours["is_pinned"]


@pytest.mark.parametrize(
    ("stack", "kind"),
    [("FSDP2", "FULL"), slow("FSDP2", "SHARDED"), slow("DDP that rebuilds its buckets", "")],
)
def test_a_run_resumes_to_the_same_bits(run, tmp_path, stack, kind):
    settings = {
        "folder": tmp_path,
        "dtype": torch.float32,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    settings |= {"fsdp_config": {"state_dict_type": f"{kind}_STATE_DICT"}} if kind else {}
    straight = run(stacks.train, stack, SEVEN_BYTES, **settings)[0]
    resumed = run(
        stacks.train, stack, SEVEN_BYTES, resume=str(tmp_path / "checkpoint-2"), **settings
    )
    if kind:
        assert_same_bits(resumed[0]["weights"], straight["weights"])
    else:  # DDP adds up its first step in another order
        assert_moved_alike(resumed[0], straight)


@pytest.mark.parametrize("stack", ["FSDP2", slow("FSDP2 on the host")])
def test_an_evaluation_before_training_changes_nothing(run, stack):
    first, second = (
        run(stacks.train, stack, SEVEN_BYTES, dtype=torch.float32, evaluates_first=each)[0]
        for each in (True, False)
    )
    assert_same_bits(first["weights"], second["weights"])
    assert first["explained"] == second["explained"]


def peak_of_prepare(**options):
    from accelerate import Accelerator

    from torchops_ds.optim import FusedAdagrad

    with stacks._as_on_gpus(False):
        model = torch.nn.Linear(1024, 1024, bias=False).to("toy")
        optimizer = FusedAdagrad(model.parameters(), **options)
        optimizer.load_state_dict(optimizer.state_dict())
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        Accelerator().prepare(model, optimizer)
        return torch.accelerator.max_memory_allocated() - before, len(optimizer.state)


@pytest.mark.parametrize("offloads", [True, False])
def test_accelerate_makes_no_copy_of_the_state_on_the_device(one, offloads):
    assert one.run(peak_of_prepare, cpu_offload=offloads) == [(0, 1)]
