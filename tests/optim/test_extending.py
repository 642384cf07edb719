"""What a new rule or a new codec gets from the shared code, with no change to it."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    Muon,
    build,
    compiled,
    give_grads,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from tests.swap.twins import SMALLEST
from torchops_ds._rules.kernels import rule_of_kernel
from torchops_ds._rules.rule import Kind, Stage
from torchops_ds._rules.rule_sets import RuleSet
from torchops_ds._state.buffers import Buffer
from torchops_ds._state.codecs.scaled import ScaledCodes
from torchops_ds.optim import FusedAdam
from torchops_ds.optim._base import FusedOptimizer

STORES = {
    "memory": lambda folder: {},
    "host": lambda folder: {"cpu_offload": True},
    "file": lambda folder: {"swap_dir": folder, "buffer_bytes": SMALLEST},
}


def _update(controls, batch):
    every = batch.params, batch.grads, batch.arrays["mean"], batch.arrays["rows"], batch.steps
    for param, grad, mean, rows, count in zip(*every, strict=True):
        mean.lerp_(grad, 0.5)
        rows.add_(grad.square().mean(1))
        param.sub_(batch.inputs["lr"] * mean / rows.sqrt()[:, None])
        count.add_(1)


class RowRules(RuleSet):
    """A rule in Python, with a value for each row beside one for each element."""

    rules = (
        rule_of_kernel("plain_sgd")._replace(
            name="rows",
            buffers=(Buffer("mean"), Buffer("rows", shape=lambda shape: shape[:1])),
            stages=(Stage(Kind.REDUCE, lambda step, batches: step.run(_update, batches)),),
            op=None,
        ),
    )


class ByRows(FusedOptimizer):
    _rule_set = RowRules

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1, "weight_decay": 0.0}, **options)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("how", ["eager", "compiled", "inside backward"])
def test_a_rule_with_a_buffer_of_another_shape(tmp_path, fresh_compiler, store, how):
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
def test_a_codec_that_the_kernels_do_not_know(tmp_path, kind, store):
    """Our 8-bit codecs pretend to be such, and must give the kernels' bits."""
    native = train(build(kind, "seven_bytes", "cpu"), range(3))
    with (
        mock.patch.object(ScaledCodes, "is_native", False),
        build(kind, "seven_bytes", "cpu", **STORES[store](tmp_path)) as optimizer,
    ):
        give_grads(params_of(optimizer), 0)
        assert optimizer._planner.plan().packed is None
        assert_same_bits(snapshot(train(optimizer, range(3))), snapshot(native))
