"""What a new rule or a new codec gets from the shared code, with no change to it."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torchops_ds
from tests.support.process import ROOT
from tests.support.steps import assert_same_bits
from tests.support.training import (
    Muon,
    build,
    compiled,
    give_grads,
    snapshot,
    through_a_file,
    train,
)
from tests.swap.twins import SMALLEST
from torchops_ds._rules.rule import rule_of_kernel
from torchops_ds._rules.rule_sets import RuleSet
from torchops_ds._state.specs import StateSpec
from torchops_ds._step import packed
from torchops_ds.optim import FusedAdam
from torchops_ds.optim._base import FusedOptimizer

STORES = {
    "memory": lambda folder: {},
    "host": lambda folder: {"cpu_offload": True},
    "file": lambda folder: {"swap_dir": folder, "buffer_bytes": SMALLEST},
}


def _update(bucket):
    for member in bucket.members:
        mean, rows = member.state
        mean.lerp_(member.grad, 0.5)
        rows.add_(member.grad.square().mean(1))
        member.weight.sub_(bucket.inputs["lr"] * mean / rows.sqrt()[:, None])
        member.step.add_(1)


class RowRules(RuleSet):
    """A rule in Python, with a value for each row beside one for each element."""

    rules = (
        rule_of_kernel("plain_sgd")._replace(
            name="rows",
            states=(StateSpec("mean"), StateSpec("rows", shape=lambda shape: shape[:1])),
            update=lambda step, buckets: step.run(_update, buckets),
            is_traceable=False,
        ),
    )


class ByRows(FusedOptimizer):
    _rule_set = RowRules

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1, "weight_decay": 0.0}, **options)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("how", ["eager", "compiled", "inside backward"])
def test_a_rule_with_a_state_of_another_shape(tmp_path, fresh_compiler, store, how):
    param = torch.nn.Parameter(torch.zeros(70, 301))
    weight, mean, rows = torch.zeros(70, 301).double(), 0, 0
    with contextlib.ExitStack() as stack:
        saved = None
        for seed in range(3):  # each step is by a new optimizer, from the last one's checkpoint
            optimizer = stack.enter_context(ByRows([param], **STORES[store](tmp_path)))
            if saved:
                optimizer.load_state_dict(saved)
            give_grads([param], seed)
            grad = param.grad.double()
            if how == "inside backward":
                param.grad = None
                with optimizer.step_in_backward():
                    param.backward(grad.float())
            else:
                (compiled(optimizer.step)[0] if how == "compiled" else optimizer.step)()
            saved = through_a_file(optimizer)
            mean, rows = (mean + grad) / 2, rows + grad.square().mean(1)
            weight -= 0.1 * mean / rows.sqrt()[:, None]
    torch.testing.assert_close(param, weight.float())
    torch.testing.assert_close(saved["state"][0]["rows"], rows.float())


def test_a_checkpoint_with_the_wrong_number_of_rows_is_refused():
    optimizer = train(ByRows([torch.zeros(4, 3)]), [0])
    saved = through_a_file(optimizer)
    saved["state"][0]["rows"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"\['rows'\]: expected shape \[4\].*, got \[3\]"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("kind", [FusedAdam, Muon])
def test_a_codec_that_the_kernels_do_not_know(request, tmp_path, kind, store):
    """Our 8-bit codecs pretend to be such, and must give the kernels' bits."""
    native = train(build(kind, "seven_bytes", "cpu"), range(3))
    packed._stored_as.cache_clear()
    request.addfinalizer(packed._stored_as.cache_clear)
    with contextlib.ExitStack() as stack:
        optimizer = stack.enter_context(
            build(kind, "seven_bytes", "cpu", **STORES[store](tmp_path))
        )
        for spec in {spec for rule in optimizer._context.rules.rules for spec in rule.states}:
            stack.enter_context(mock.patch.object(spec.codecs[torch.int8], "name", ""))
        assert_same_bits(snapshot(train(optimizer, range(3))), snapshot(native))
        assert isinstance(optimizer._executor.plan(), list)


@pytest.fixture(scope="module")
def with_new_codecs(tmp_path_factory):
    """A copy of the package with two more files in `_codecs`, and no other change."""
    root = tmp_path_factory.mktemp("package")
    shutil.copytree(Path(torchops_ds.__file__).parent, root / "torchops_ds", symlinks=False)
    for file in Path(__file__).with_name("new_codecs").glob("*.py.in"):
        shutil.copy(file, root / "torchops_ds" / "_codecs" / file.stem)
    return root


def test_a_codec_without_scales_and_one_of_half_a_byte_train_in_every_store(with_new_codecs):
    script = Path(__file__).with_name("new_codecs") / "train.py"
    environment = {**os.environ, "PYTHONPATH": f"{with_new_codecs}{os.pathsep}{ROOT}"}
    command = [sys.executable, script, with_new_codecs]
    subprocess.run(command, env=environment, check=True)
