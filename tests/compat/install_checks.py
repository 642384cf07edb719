"""What install() does to a DeepSpeed that was imported first. It cannot be undone, so
test_install.py runs this as a program."""

import importlib
import multiprocessing
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch

BUILDERS = {
    "CPUAdamBuilder": "cpu_adam",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLionBuilder": "fused_lion",
    "FusedLambBuilder": "fused_lamb",
    "AsyncIOBuilder": "async_io",
    "PinMemoryBuilder": "pin_memory",
}


def check_refusals(deepspeed, compat):
    from deepspeed.runtime.zenflow import zenflow_utils

    stock = deepspeed.ops.adam.cpu_adam.CPUAdamBuilder
    for change, missing in [
        (mock.patch.object(zenflow_utils, "zenflow_optimizer_process", lambda x: 0), "ctrl"),
        (mock.patch.dict(sys.modules, {"deepspeed.ops.op_builder.all_ops": None}), "ALL_OPS"),
    ]:
        with change, pytest.raises(RuntimeError, match=f"is not recognised: .*{missing}"):
            compat.install()
        assert deepspeed.ops.adam.cpu_adam.CPUAdamBuilder is stock


def check_builders(deepspeed, compat):
    accelerator = deepspeed.get_accelerator()
    for name, module in BUILDERS.items():
        builders = [getattr(deepspeed.ops.op_builder, name)(), accelerator.create_op_builder(name)]
        for builder in [*builders, accelerator.get_op_builder(name)()]:
            assert builder.load(verbose=False) is getattr(compat, module)
            assert builder.is_compatible() and module == builder.NAME
        assert deepspeed.ops.__compatible_ops__[module]
    for path, name in [("ops.aio", "AsyncIOBuilder"), ("ops.pin_memory", "PinMemoryBuilder")]:
        builder = getattr(importlib.import_module(f"deepspeed.{path}"), name)
        assert builder().load() is getattr(compat, BUILDERS[name])
    assert accelerator.get_op_builder(
        "ShareMemCommBuilder" if accelerator.device_name() == "cpu" else "QuantizerBuilder"
    ).__module__.startswith("deepspeed.")


def check_superoffload():
    from deepspeed.runtime.superoffload.superoffload_utils import SuperOffloadCPUOptimizer

    settings = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
    optimizer = SuperOffloadCPUOptimizer({**settings, "bias_correction": True}, 1.0, 8, False)
    param = torch.ones(8).share_memory_()
    for rollback, expected in [(False, 0.9), (True, 1.0)]:
        optimizer.async_step(0, 0, param, torch.ones(8), rollback=rollback)
        while optimizer.get_result() is None:
            assert optimizer.cpuadam_process.is_alive()
            threading.Event().wait(0.05)
        torch.testing.assert_close(param, torch.full((8,), expected))
    optimizer.close()


def check_zenflow_failure(compat):
    from deepspeed.runtime.zenflow.zenflow_utils import zenflow_optimizer_process

    op, ready = compat.cpu_adam, multiprocessing.Event()
    control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8)
    op.zenflow_adam_ctrl_init(control.data_ptr(), 1)
    with pytest.raises(ValueError):
        zenflow_optimizer_process([], control, ready, [8000], True)
    assert ready.is_set()
    with pytest.raises(RuntimeError, match="the worker failed: ValueError"):
        op.zenflow_adam_wait(control.data_ptr(), 0)


if __name__ == "__main__":
    import deepspeed
    from deepspeed.ops.op_builder import FusedLambBuilder

    on_cpu = deepspeed.get_accelerator().device_name() == "cpu"
    if on_cpu:  # the table exists before install() here, and is made after it otherwise
        assert not deepspeed.ops.__compatible_ops__.get("fused_lamb")

    from torchops_ds import compat

    check_refusals(deepspeed, compat)
    with mock.patch.object(deepspeed, "__version__", "9.0.0"):
        with pytest.warns(UserWarning, match="is tested with DeepSpeed .* this is 9.0.0"):
            compat.install()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            compat.install()
    check_builders(deepspeed, compat)
    assert FusedLambBuilder().load() is compat.fused_lamb  # the user's own name for it
    if on_cpu:
        check_superoffload()
        check_zenflow_failure(compat)
    print("all checked")
