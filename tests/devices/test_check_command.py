"""`python -m torchops_ds check` passes right kernels and fails wrong ones."""

import re
import warnings
from functools import partial

import pytest
import torch

from tests.support.process import run_python
from torchops_ds import _library
from torchops_ds._conformance import suite
from torchops_ds._conformance.check import Mismatch
from torchops_ds.cli import main
from torchops_ds.portable.kernels import portable_kernel
from torchops_ds.swap import _ops as swap_ops

from . import vendors

PUBLIC_OPS = [op for op in _library.op_names if not op.startswith("_")]

# All ops take a minute on each device. An optimizer op and a swap op exercise the command.
some_ops_or_all = pytest.mark.parametrize(
    "ops",
    [
        pytest.param(["fused_adam_", "fused_lamb_", "swap_in"], id="some"),
        pytest.param([], id="all", marks=pytest.mark.slow),
    ],
)


def selecting(ops):
    return [f"--op={op}" for op in ops]


def rows_of(output):
    header, *rows = (re.split(r"\s\s+", line) for line in output.partition("\n\n")[0].splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def assert_all_passed(status, output, ops):
    assert status == 0 and "FAIL" not in output, output
    rows = rows_of(output)
    assert set(ops or PUBLIC_OPS) <= rows.keys()
    assert not any("-" in row.values() for row in rows.values())
    return rows


@some_ops_or_all
def test_the_cpu_passes_without_the_test_packages(ops):
    hidden = ["pytest", "expecttest", "hypothesis", "numpy", "tests"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden}));"
        "runpy.run_module('torchops_ds', run_name='__main__')"
    )
    result = run_python("-c", program, "check", "--device", "cpu", *selecting(ops), check=False)
    rows = assert_all_passed(result.returncode, result.stdout or result.stderr, ops)
    assert rows["fused_adam_"]["kernel"] == "built-in"
    assert "left out" not in result.stdout


@some_ops_or_all
def test_the_toy_device_passes(toy, ops):
    status, output = toy.run(vendors.check, "--device", "toy", *selecting(ops))
    rows = assert_all_passed(status, output, ops)
    assert {row["kernel"] for row in rows.values()} == {"portable"}
    assert "toy:0 has no float64" in output


def test_the_toy_devices_own_kernel_passes(fresh_process):
    arguments = ["--device", "toy", "--import", "examples.toy_device.native", "--op", "grad_norm"]
    status, output = fresh_process.run(vendors.check, *arguments)
    assert status == 0, output
    assert rows_of(output)["grad_norm"]["kernel"] == "grad_norm.cpp"


def test_a_wrong_vendor_kernel_fails():
    arguments = ["--device", "toy", "--import", "tests.devices.wrong_vendor", "--op", "adam_update"]
    result = run_python("-m", "torchops_ds", "check", *arguments, check=False)
    assert result.returncode == 1, result.stderr
    row = rows_of(result.stdout)["adam_update"]
    assert (row["kernel"], row["dtypes"]) == ("wrong_vendor.py", "0/28 FAIL")
    assert "param of tensor 0: element 0: expected" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "abacus"], "check: --device: expected a device that works here"),
        (["--device", "meta"], "check: --device: expected a device that works here"),
        (["--device", "cpu", "--import", "abacus"], "check: --import: expected an importable"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["check", *arguments]) == 2
    assert capsys.readouterr().err.startswith(message)


def ignoring(*names):
    def kernel(op, *arguments, **options):
        return portable_kernel(op, *arguments, **{k: options[k] for k in options.keys() - names})

    return kernel


def after(spoil):
    def kernel(op, *arguments, **options):
        result = portable_kernel(op, *arguments, **options)
        spoil(*arguments)
        return result

    return kernel


def one_past_the_end(params, *others):
    params[0].as_strided((1,), (1,), params[0].storage_offset() + params[0].numel()).zero_()


def as_if_contiguous(op, params, grads, *others, **options):
    grads = [grad.as_strided(grad.shape, torch.empty(grad.shape).stride()) for grad in grads]
    return portable_kernel(op, params, grads, *others, **options)


def other_random_bits(op, *arguments, rounding_keys, **options):
    keys = [key + 1 for key in rounding_keys]
    return portable_kernel(op, *arguments, rounding_keys=keys, **options)


def tensor_by_tensor(op, chunk_size, noop_flag, grads, params, exp_avgs, *others):
    for grad, param, exp_avg in zip(grads, params, exp_avgs, strict=True):
        portable_kernel(op, chunk_size, noop_flag, [grad], [param], [exp_avg], *others)


def in_memory_order(op, token, tensor, *others):
    swap_ops.swap_out(token, tensor.as_strided((tensor.numel(),), (1,)), *others)


PLANTED_FAULTS = [
    ("fused_adam_", "first step", lambda *arguments, **options: None),
    ("fused_adam_", "maximize", ignoring("maximize")),
    ("fused_adam_", "adam_w_mode=False", ignoring("adam_w_mode")),
    ("fused_adam_", "bias_correction=False", ignoring("bias_correction")),
    ("fused_adam_", "grad_scale", ignoring("grad_scale")),
    ("fused_adam_", "clipping", ignoring("grad_norm", "max_grad_norm")),
    ("fused_adam_", "master weights", ignoring("master_params")),
    ("fused_adam_", "stochastic rounding", other_random_bits),
    ("fused_adam_", "transposed gradient", as_if_contiguous),
    ("fused_adam_", "unaligned", after(one_past_the_end)),
    (
        "fused_adam_",
        "weight_decay=0.0",
        after(lambda params, *others: params[0][-1].mul_(1 + 2e-5)),
    ),
    ("fused_adam_", "weight_decay=0.0", after(lambda params, grads, *others: grads[0].zero_())),
    ("fused_adam_", "weight_decay=0.0", after(lambda *arguments: arguments[4][-1].add_(1))),
    ("fused_lion_", "flag that skips the step", ignoring("found_inf")),
    ("fused_lion_", "NaN gradient", after(lambda params, *others: params[0].nan_to_num_())),
    ("fused_lamb_", "max_coeff", ignoring("max_coeff")),
    ("fused_lamb_", "min_coeff", ignoring("min_coeff")),
    ("fused_lamb_", "weight_decay=0.0", lambda *arguments: portable_kernel(*arguments) * 1.001),
    ("fused_step_", "lamb, measure: eps_inside_sqrt=True", ignoring("options")),
    ("fused_step_", "lamb, finish: eps_inside_sqrt=True", ignoring("options")),
    ("decode_state_", "codes: float32", lambda *arguments: None),
    (
        "encode_state_",
        "extra_8_bits: float32",
        lambda *arguments, **keys: portable_kernel(*arguments),
    ),
    ("grad_norm", "grad_scale", ignoring("grad_scale")),
    ("grad_norm", "late step", lambda *arguments: portable_kernel(*arguments).double()),
    ("multi_tensor_lion", "a tensor that is too short", tensor_by_tensor),
    ("adam_rollback", "first step", after(lambda *arguments: arguments[9].add_(1e-9))),
    ("adam_rollback", "a beta of 0", lambda *arguments: None),
    ("swap_out", "transposed", in_memory_order),
    ("swap_in", "float32", lambda *arguments: None),
]


@pytest.mark.parametrize(
    ("op", "name", "kernel"), PLANTED_FAULTS, ids=[f"{op}-{name}" for op, name, _ in PLANTED_FAULTS]
)
def test_a_planted_fault_is_found(op, name, kernel):
    cpu = torch.device("cpu")
    (check,) = (c for c in suite.checks(op, cpu, suite.supported_dtypes(cpu)) if c.name == name)
    check.run()
    with torch.library._scoped_library("deepspeed", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel

        library.impl(op, partial(kernel, op), "CPU", allow_override=True)
        with pytest.raises(Mismatch):
            check.run()
