"""The library as it was built, and the package without it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import torchops_ds
from tests.support.kernels import OPTIMIZER_OPS
from tests.support.process import run, run_python
from tests.support.steps import Tensors, arguments
from torchops_ds import _cuda, _library, cli
from torchops_ds._declarations import PACKED_OP

PACKAGE = Path(torchops_ds.__file__).parent
LIBRARY = "libtorchops_cuda.so"
BUILT = {"library": LIBRARY, "cuda": "13.0", "architectures": "9.0"}


def rows_of(report):
    return {line.split()[0]: line.split()[1:] for line in report.splitlines() if line}


def test_report_shows_every_back_end_for_each_op(cuda_library, capsys):
    assert cli.main(["report"]) == 0
    report = capsys.readouterr().out
    rows = rows_of(report)
    assert rows["op"] == ["CPU", "CUDA", "PrivateUse1", "fake"]
    assert set(OPTIMIZER_OPS) <= set(_library.op_names)
    for op in set(_library.op_names) - {PACKED_OP}:
        assert rows[op] == ["yes"] * 4, op
    assert re.search(r"CUDA kernels +built with CUDA \d", report)


@pytest.mark.parametrize("op", OPTIMIZER_OPS)
def test_the_cuda_key_leads_into_the_library(cuda_library, op):
    """The checks come before anything that needs a GPU."""
    kernels = torch._C._dispatch_dump(_library.qualified(op))
    assert re.search(r"^CUDA: registered at .*kernels\.h", kernels, re.MULTILINE)
    tensors = Tensors.ones([3], "cpu")
    tensors.grads[0] = tensors.grads[0].int()
    with pytest.raises(ValueError, match=f"^{op}: grad.*got int32"):
        keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        _library.overload(op).redispatch(keys, **arguments(op, tensors))


def test_the_library_has_its_own_runtime_and_needs_only_the_stable_abi(cuda_library):
    needed = run(["readelf", "--dynamic", PACKAGE / LIBRARY]).stdout
    assert "libtorch_cuda.so" in needed
    assert not re.search(r"libcudart|libcuda\.|libc10|libpython", needed)
    symbols = run(["nm", "--dynamic", "--demangle", PACKAGE / LIBRARY]).stdout
    # Torch's copy of the runtime, or the CPU's backend(), could take the place of a visible name.
    assert not re.search(r"^\S* +\w (_*cuda[A-Z]|torchops::backend)", symbols, re.MULTILINE)
    assert not re.search(r" U (at|c10|torch)::", symbols)


def test_importing_starts_no_driver(cuda_library):
    """So the process can still fork."""
    program = """if True:
        import sys, torch
        print("ours from here", file=sys.stderr, flush=True)
        import torchops_ds
        print("ours to here", file=sys.stderr, flush=True)
        assert not torch.cuda.is_initialized()
    """
    log = run_python("-c", program, env={"LD_DEBUG": "files"}).stderr
    ours = log.partition("ours from here")[2].partition("ours to here")[0]
    assert LIBRARY in ours and "libcuda.so" not in ours


@pytest.mark.parametrize(
    ("build", "torch_cuda", "reason"),
    [
        (None, "13.0", "not loaded: .*_build_info.json"),
        ({"skipped": "found no nvcc"}, "13.0", "not built: found no nvcc"),
        (BUILT, "13.0", f"not loaded: .*{LIBRARY}.*No such file"),
        (BUILT, None, "not loaded: torch .* has no CUDA"),
    ],
)
def test_the_loader_says_why(build, torch_cuda, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    if build is not None:
        (tmp_path / "_build_info.json").write_text(json.dumps({"cuda": build}))
    kernels = _cuda.load(tmp_path)
    assert kernels.register is None
    assert re.match(reason, kernels.description)


@pytest.mark.parametrize(
    ("driver", "reason"),
    [(12, "the driver runs only CUDA 12.*CUDA_HOME=TOOLKIT pip install"), (13, "No such file")],
)
def test_beside_an_older_torch_the_driver_decides(driver, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(_cuda, "_drivers_cuda", lambda: driver)
    (tmp_path / "_build_info.json").write_text(json.dumps({"cuda": BUILT}))
    assert re.search(reason, _cuda.load(tmp_path).description)


WITHOUT_THE_LIBRARY = """
import warnings, torch
torch.version.cuda = "13.0"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import torchops_ds.cli
    grads, norm = [torch.tensor([3.0, 4.0])], torch.ops.deepspeed.grad_norm.default
    assert norm(grads) == 5 and not caught, caught
    for _ in range(2):
        assert norm.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), grads) == 5
(warning,) = caught
print("warning", warning.message)
torchops_ds.cli.main(["report"])
"""


def test_with_a_broken_library_the_portable_kernels_serve_after_one_warning(tmp_path):
    copy = tmp_path / "torchops_ds"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns(LIBRARY))
    (copy / LIBRARY).write_text("cut off")
    (copy / "_build_info.json").write_text(json.dumps({"cuda": BUILT}))
    output = run_python("-c", WITHOUT_THE_LIBRARY, cwd=tmp_path).stdout
    assert re.search("^warning .*portable kernels.*file too short", output, re.MULTILINE)
    assert re.search("^CUDA kernels +not loaded: .*file too short", output, re.MULTILINE)
    for op in OPTIMIZER_OPS:
        assert rows_of(output)[op] == ["yes", "portable", "yes", "yes"]
