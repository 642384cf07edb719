"""What users stored with a release opens whole, and the run goes on as it did then.

Later steps are the same to the bit where nothing is rounded at random and no matrices are
multiplied. Elsewhere the weights must stay close.
"""

import functools
import pickle
import warnings

import pytest
import torch

from tests.distributed.conftest import one_rank, two_ranks  # noqa: F401
from tests.support.steps import assert_same_bits
from tests.test_docs import ROOT, blocks
from torchops_ds.optim import FusedMuon
from torchops_ds.swap import Queue

from . import RELEASES, models, runs

WITH_PICKLES = [release for release in RELEASES if (release / "pickles.pt").exists()]
EXACT_MODES = {"float32", "float64", "masters", "float16 masters", "loss scale", "positional"}
EXACT_MODES |= {"16 extra bits", "amsgrad", "momentum"}


@functools.cache
def recorded(release, name):
    return torch.load(release / f"{name}.pt")


def case(*values):
    """Each AdamWorker takes seconds to start."""
    quick = "AdamWorker" not in values or "masters, stochastic state" in values
    name = "-".join(getattr(value, "name", value) for value in values)
    return pytest.param(*values, id=name, marks=[] if quick else [pytest.mark.slow])


CASES = [
    (release, name, mode)
    for release in RELEASES
    for name in runs.CLASSES
    if (release / f"{name}.pt").exists()
    for mode in recorded(release, name)
]
each_run = pytest.mark.parametrize(("release", "name", "mode"), [case(*each) for each in CASES])


def groups_today(outcome, **changes):
    """Without its mark, False was only the default of `stochastic_rounding`, and becomes today's.

    A third item of `eps` keeps torch's Adafactor out, and is no part of the run.
    """

    def today(group):
        is_the_default = not (group["stochastic_rounding"] or group["format_version"] - 1 & 2)
        rounding = {"stochastic_rounding": None} if is_the_default else {}
        eps = {"eps": group["eps"][:2]} if "beta2_decay" in group else {}
        return {**group, **rounding, **eps, **changes}

    return [*map(today, outcome["optimizer"]["param_groups"])]


def assert_same_outcome(actual, expected):
    """No group has a key more, either: `dcp.load` would miss it in older checkpoints."""
    assert actual["optimizer"].keys() == expected["optimizer"].keys()
    assert groups_today(actual) == groups_today(expected)
    for group in actual["optimizer"]["param_groups"]:
        assert group["stochastic_rounding"] is not False or group["format_version"] - 1 & 2
    assert_same_bits(actual["optimizer"]["state"], expected["optimizer"]["state"])
    assert_same_bits(actual["weights"], expected["weights"])


def assert_same_run(actual, expected, name, mode):
    if mode in EXACT_MODES and not name.startswith("FusedMuon"):
        assert_same_outcome(actual, expected)
        return
    assert groups_today(actual, rounding_seed=0) == groups_today(expected, rounding_seed=0)
    for key, theirs in expected["optimizer"]["state"].items():
        ours = actual["optimizer"]["state"][key]
        assert ours["step"] == theirs["step"]
        assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
            k: (v.dtype, v.shape) for k, v in theirs.items()
        }
    for ours, theirs in zip(actual["weights"], expected["weights"], strict=True):
        # Each of three steps may round the other way. In Lion, that can turn a sign.
        places = 3 * torch.finfo(ours.dtype).eps
        noise = 1e-5 if mode in EXACT_MODES else 0.07 if "Lion" in name else 0.012
        torch.testing.assert_close(ours, theirs, rtol=places, atol=noise)


@each_run
def test_the_same_program_writes_the_same_checkpoint(release, name, mode, tmp_path):
    params = [torch.nn.Parameter(weight) for weight in runs.fresh_weights(mode)]
    with runs.opened(name, params, mode, tmp_path) as optimizer:
        runs.train(optimizer, mode, runs.BEFORE)
        ours = runs.outcome(optimizer)
    assert_same_run(ours, recorded(release, name)[mode]["saved"], name, mode)


@pytest.mark.parametrize(("release", "name", "mode"), CASES, ids=lambda v: getattr(v, "name", v))
def test_a_checkpoint_opens_whole_and_quietly(release, name, mode, tmp_path):
    saved = recorded(release, name)[mode]["saved"]
    params = [torch.nn.Parameter(weight.clone()) for weight in saved["weights"]]
    with runs.opened(name, params, mode, tmp_path) as optimizer, warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(saved["optimizer"])
        assert_same_outcome(runs.outcome(optimizer), saved)


@each_run
def test_a_checkpoint_brings_its_options_and_goes_on(release, name, mode, tmp_path):
    saved, after = recorded(release, name)[mode].values()
    params = [torch.nn.Parameter(weight.clone()) for weight in saved["weights"]]
    with runs.opened(name, params, None, tmp_path) as optimizer:
        optimizer.load_state_dict(saved["optimizer"])
        runs.train(optimizer, mode, runs.AFTER)
        assert_same_run(runs.outcome(optimizer), after, name, mode)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_plain_bfloat16_checkpoint_stops_losing_updates(release):
    saved = recorded(release, "FusedAdam")["bfloat16"]["saved"]
    params = [torch.nn.Parameter(torch.ones_like(weight)) for weight in saved["weights"]]
    with runs.opened("FusedAdam", params, None, None) as optimizer:
        optimizer.load_state_dict(saved["optimizer"])
        optimizer.param_groups[0].update(lr=1e-4, weight_decay=0.0)
        params[0].grad = torch.ones_like(params[0])
        for _ in range(1000):
            optimizer.step()
    assert params[0].float().mean().item() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("release", "name", "mode"),
    [case(release, *key) for release in WITH_PICKLES for key in recorded(release, "pickles")],
)
def test_a_pickled_optimizer(release, name, mode):
    optimizer = pickle.loads(bytes(recorded(release, "pickles")[name, mode].tolist()))
    saved, after = recorded(release, name)[mode].values()
    try:
        assert_same_outcome(runs.outcome(optimizer), saved)
        runs.train(optimizer, mode, runs.AFTER)
        assert_same_run(runs.outcome(optimizer), after, name, mode)
    finally:
        optimizer.close()


@pytest.mark.parametrize(
    ("release", "name"),
    [case(r, name) for r in RELEASES for name in recorded(r, "two_ranks/outcomes")],
)
def test_a_distributed_checkpoint(one_rank, two_ranks, release, name):  # noqa: F811
    folder, expected = release / "two_ranks", recorded(release, "two_ranks/outcomes")[name]
    for ours in two_ranks.run(runs.resume_sharded, name, folder, True):
        assert_same_outcome(ours["saved"], expected["saved"])
        assert_same_run(ours["after"], expected["after"], name, runs.SHARDED[name])
    (alone,) = one_rank.run(runs.resume_sharded, name, folder, False)
    if runs.MODES[runs.SHARDED[name]][1].get("state_dtype") != torch.int8:
        assert_same_outcome(alone["saved"], expected["saved"])
    else:  # its blocks are other ones
        assert_same_bits(alone["saved"]["weights"], expected["saved"]["weights"])
        for ours, theirs in zip(
            alone["after"]["weights"], expected["after"]["weights"], strict=True
        ):
            torch.testing.assert_close(
                ours, theirs, rtol=3 * torch.finfo(ours.dtype).eps, atol=0.012
            )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("distributed", [False, True])
def test_a_whole_model_under_muon_after_the_upgrade_step(distributed):
    saved, after = recorded(RELEASES[1], "bare_muon").values()
    model = runs.convolution()
    optimizer = FusedMuon([{"params": model.parameters(), "matrices": "flattened"}], use_muon=True)
    if distributed:
        runs.load_distributed(model, optimizer, RELEASES[1] / "bare_muon")
    else:
        model.load_state_dict(dict(zip(model.state_dict(), saved["weights"], strict=True)))
        optimizer.load_state_dict(saved["optimizer"])
    assert_same_outcome(runs.outcome(optimizer), saved)
    runs.train(optimizer, "float32", runs.AFTER)
    assert_same_run(runs.outcome(optimizer), after, "FusedMuon", "float32")


@pytest.mark.parametrize("name", models.NAMES)
def test_a_run_of_muon_on_a_model_goes_on_with_the_roles_that_it_had(name):
    weights, saved, after = recorded(RELEASES[2], "muon_on_models")[name].values()
    model = models.build(name)
    model.load_state_dict(weights)
    optimizer = FusedMuon(model, **models.OPTIONS)
    today = repr(optimizer).partition("Parameters")[2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(saved["optimizer"])
    assert repr(optimizer).partition("Parameters")[2] != today
    assert_same_outcome(runs.outcome(optimizer), saved)
    runs.train(optimizer, "float32", runs.AFTER)
    assert_same_run(runs.outcome(optimizer), after, "FusedMuon", "float32")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", models.DISTRIBUTED)
def test_so_does_a_distributed_checkpoint_after_the_changelogs_upgrade_step(name):
    _, saved, after = recorded(RELEASES[2], "muon_on_models")[name].values()
    model, folder = models.build(name), RELEASES[2] / f"muon_on_{name}"
    exec(blocks(ROOT / "CHANGELOG.md", "python")[0], recipe := {})
    optimizer = FusedMuon(recipe["saved_groups"](model, folder), **models.OPTIONS)
    runs.load_distributed(model, optimizer, folder)
    assert_same_outcome(runs.outcome(optimizer), saved)
    runs.train(optimizer, "float32", runs.AFTER)
    assert_same_run(runs.outcome(optimizer), after, "FusedMuon", "float32")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_swap_file(release, tmp_path):
    with Queue() as queue:
        for offset, tensor in runs.swapped_tensors().items():
            read = torch.empty_like(tensor)
            torch.ops.deepspeed.swap_in(queue.token, read, str(release / "swap.bin"), offset)
            assert_same_bits(read, tensor)
            torch.ops.deepspeed.swap_out(queue.token, tensor, str(tmp_path / "swap.bin"), offset)
    assert (tmp_path / "swap.bin").read_bytes() == (release / "swap.bin").read_bytes()
