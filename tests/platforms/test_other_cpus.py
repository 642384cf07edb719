"""CPUs other than this one, under qemu-user. Debian: qemu-user and g++-aarch64-linux-gnu."""

import itertools
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from build_support import toolchain
from build_support.ninja_file import NinjaFile
from tests.support.process import run
from tests.support.steps import FUSED, Tensors, take_step
from torchops_ds._conformance.arguments import ENTRIES as EVERY_ENTRY
from torchops_ds._conformance.reference import Hyperparameters

pytestmark = pytest.mark.slow

OTHER = {"x86_64": "aarch64", "aarch64": "x86_64"}[platform.machine()]
EMULATED_SETS = {"aarch64": ["neon", "baseline"], "x86_64": ["avx2", "baseline"]}[OTHER]
DTYPE_CODES = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.float64: 4}
DTYPE_CODES |= {torch.uint8: 7, torch.int8: 8, torch.int16: 9}
COUNT = 40_011


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@pytest.fixture(scope="module")
def step_filter(tmp_path_factory):
    compiler, plan = tool(f"{OTHER}-linux-gnu-g++"), NinjaFile(tmp_path_factory.mktemp(OTHER))
    command = [
        compiler,
        *toolchain.CXX_FLAGS,
        *toolchain.include_flags(),
        *toolchain.torch_flags(),
        "-Werror",
    ]
    sources = [Path(__file__).with_name("step_filter.cpp"), *toolchain.sources("ops/cpu/*.cpp")]
    objects = [plan.compile(source, command) for source in sources]
    objects += [
        plan.compile(source, [*command, *flags], f".{name}")
        for name, flags in toolchain.instruction_sets(OTHER).items()
        for source in toolchain.sources("ops/cpu/isa/*.cpp")
    ]
    plan.build(program := plan.link("step_filter", objects, [compiler, "-static"]))
    return [tool(f"qemu-{OTHER}"), "-cpu", "max", program]


def raw(tensors):
    return b"".join(t.view(torch.uint8).numpy().tobytes() for t in tensors if t is not None)


def filtered(step_filter, instruction_set, op, mode, roles, scales=()):
    roles = [*roles[:-1], None, roles[-1]]  # no rule here has a fourth state
    low_bits = {torch.int8: 5, torch.int16: 6}.get(getattr(roles[-1], "dtype", None), 0)
    flags = [COUNT, 4 if mode == "masters" else low_bits, int(mode == "stochastic")]
    flags += [DTYPE_CODES[getattr(tensor, "dtype", None)] for tensor in roles]
    flags += [float(getattr(Hyperparameters(), each.name)) for each in EVERY_ENTRY[op].rule.inputs]
    command = [*step_filter, instruction_set, EVERY_ENTRY[op].rule.name, *map(str, flags)]
    given = raw([*roles, *scales])
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


@pytest.mark.parametrize("instruction_set", EMULATED_SETS)
@pytest.mark.parametrize("op", FUSED)
def test_the_other_architecture_gives_the_same_bits(step_filter, op, instruction_set):
    narrow = itertools.product([torch.bfloat16, torch.float16], ["", "masters", "stochastic"])
    for dtype, mode in [(torch.float32, ""), (torch.float64, ""), *narrow]:
        tensors = Tensors.random(
            [COUNT], "cpu", dtype, torch.float32 if mode == "masters" else None
        )
        param, grad, exp_avg, exp_avg_sq, _, third = tensors.all()
        exp_avg.uniform_(), exp_avg_sq.uniform_()
        master = param.float() if mode == "masters" else None
        roles = [param, grad, exp_avg, exp_avg_sq, third, None]
        if master is not None:
            roles[0], roles[-1] = master, param

        theirs = filtered(step_filter, instruction_set, op, mode, roles)
        options = {"masters": {"master_params": [master]}, "stochastic": {"rounding_keys": [0]}}
        take_step(op, tensors, Hyperparameters(), **options.get(mode, {}))
        same = theirs == raw(roles)
        assert same, (dtype, mode)


@pytest.mark.parametrize("instruction_set", EMULATED_SETS)
@pytest.mark.parametrize("extra_dtype", [torch.int8, torch.int16, None])
def test_it_gives_the_same_codes_and_extra_bits(step_filter, extra_dtype, instruction_set):
    def noise(dtype, count=COUNT, low=-120):
        return torch.randint(low, 120, (count,)).to(dtype)

    for op in ("adam", "lamb, whole"):
        tensors = Tensors.random([COUNT], "cpu", torch.bfloat16 if extra_dtype else torch.float32)
        tensors.exp_avgs, tensors.exp_avg_sqs = [noise(torch.int8)], [noise(torch.uint8, low=1)]
        scales = [noise(torch.uint8, -(-COUNT // 128), 100) for _ in range(2)]
        extra = extra_dtype and noise(extra_dtype)
        roles = [*tensors.all()[:4], None, extra]
        theirs = filtered(step_filter, instruction_set, op, "", roles, scales)
        options = {"scales": {"exp_avg": scales[:1], "exp_avg_sq": scales[1:]}}
        options.update(master_params=extra_dtype and [extra], rounding_keys=torch.tensor([0]))
        options.update(weight_codec=extra_dtype and f"extra_{8 * extra_dtype.itemsize}_bits")
        take_step(op, tensors, Hyperparameters(), **options)
        same = theirs == raw(roles + scales)
        assert same, op


ON_AN_OLD_CPU = """
import torch, torchops_ds
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion

for make in (FusedAdam, FusedLion, FusedLamb):
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        p = torch.ones(1025, dtype=dtype, requires_grad=True)
        p.grad = torch.ones_like(p)
        options = {"bias_correction": False} if make is FusedLamb else {}
        make([p], lr=0.1, max_grad_norm=100, **options).step()
        torch.testing.assert_close(p, torch.full_like(p, 0.9))
print(torchops_ds._C.instruction_set())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs this build, which is not for x86")
@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2"), ("Nehalem", "baseline")])
def test_this_binary_on_an_older_cpu(cpu, expected):
    result = run([tool("qemu-x86_64"), "-cpu", cpu, sys.executable, "-c", ON_AN_OLD_CPU])
    assert result.stdout.split()[-1] == expected
