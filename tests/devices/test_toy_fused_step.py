"""A vendor's kernel for `fused_step_` serves every class, and one for an older op stays in use."""

import warnings
from unittest import mock

import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    MODES,
    OPTIMIZERS,
    ElementwiseAdam,
    Muon,
    build,
    compiled,
    params_of,
    snapshot,
    train,
)
from torchops_ds.optim import FusedAdam
from torchops_ds.portable import kernels

from . import vendors


def with_the_vendors_kernels():
    from examples.toy_device import fused_step

    warnings.simplefilter("ignore")  # about overriding a kernel
    return fused_step.register()


def every_class_runs_no_portable_rule():
    library = with_the_vendors_kernels()
    with mock.patch.object(kernels, "_run_rule", side_effect=AssertionError):
        for make in (make for make in OPTIMIZERS if make is not ElementwiseAdam):
            for mode in MODES:
                ours, cpus = (build(make, mode, x, max_grad_norm=0) for x in ("toy", "cpu"))
                assert ours.explain().kernels == "a vendor's"
                results = [snapshot(train(each, range(2))) for each in (ours, cpus)]
                if ours._context.rules.running:  # which are in float32 on this device
                    weights = [[state["p"].cpu() for state in each] for each in results]
                    torch.testing.assert_close(*weights, rtol=0.01, atol=1e-5)
                    continue
                assert_same_bits(*[each[1:] if make is Muon else each for each in results])
    del library


def an_older_op_is_called_wherever_it_can_take_the_step():
    library, calls = with_the_vendors_kernels(), []
    library.impl(
        "fused_adam_", lambda *_, **__: calls.append(1), "PrivateUse1", allow_override=True
    )
    for mode, count in {"masters": 2, "stochastic": 2, "seven_bytes": 0}.items():
        optimizer = build(FusedAdam, mode, "toy")

        def after_a_change(optimizer=optimizer):
            optimizer.param_groups[0]["lr"] = 0.01
            optimizer.step()

        for step in (optimizer.step, compiled(optimizer.step)[0], compiled(after_a_change)[0]):
            calls.clear()
            train(optimizer, [0], step)
            assert len(calls) == count
        assert optimizer.state[params_of(optimizer)[0]]["step"].item() == (0 if count else 3)
        torch.compiler.reset()


def test_every_class_runs_no_portable_rule(fresh_process):
    fresh_process.run(vendors.load, "examples.toy_device")
    fresh_process.run(every_class_runs_no_portable_rule)


def test_an_older_op_is_called_wherever_it_can_take_the_step(fresh_process):
    fresh_process.run(vendors.load, "examples.toy_device")
    fresh_process.run(an_older_op_is_called_wherever_it_can_take_the_step)
