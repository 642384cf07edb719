"""Each way of installing gives a package that works elsewhere, with no compiler. These download."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.support.process import ROOT, run, run_python
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

SMOKE_TEST = """
import pathlib, torch, torchops_ds
from torchops_ds.cli import main

assert pathlib.Path("installed").resolve() in pathlib.Path(torchops_ds.__file__).parents
p = torch.ones(100, requires_grad=True)
p.grad = torch.ones(100)
step = torchops_ds.optim.FusedAdam([p], lr=0.1).step
torch.compile(step, fullgraph=True, backend="aot_eager")()
step()
torch.testing.assert_close(p, torch.full_like(p, 0.8))
with torchops_ds.zenflow.AdamWorker([p], lr=0.1) as worker:
    worker.submit()
torch.testing.assert_close(p, torch.full_like(p, 0.7))
print(torch.__version__)
main(["check", "--device", "cpu"])
"""


def smoke_test(python, source, folder, *pip_options):
    """Returns the version of torch that it ran on."""
    target = folder / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", *pip_options]
    run([*pip, "--target", target, source], env={"PYTHONPATH": ""}, cwd=folder, timeout=1800)
    environment = {"PYTHONPATH": str(target), "PATH": "", "CXX": "none"}
    run([python, "-c", *blocks(ROOT / "README.md", "python")], env=environment, cwd=folder)
    return run([python, "-c", SMOKE_TEST], env=environment, cwd=folder).stdout.split()[0]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "my clone é"
    run(["git", "clone", ROOT, folder])
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """`make dist` makes the sdist, and the wheel from that."""
    run(["make", "dist", f"PYTHON={sys.executable}"], cwd=clone, timeout=1800)
    assert len(list(clone.glob("dist/*.tar.gz"))) == 1
    (path,) = clone.glob("dist/*manylinux*.whl")
    return path


def test_the_wheel_has_one_top_level_package(wheel):
    names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"torchops_ds"}


def python_with(requirement, folder):
    if not folder.exists():
        run_python("-m", "venv", folder)
    python = folder / "bin/python"
    run([python, "-m", "pip", "install", requirement, "tqdm", "numpy"], timeout=1800)
    return python


def test_one_wheel_serves_this_torch_and_the_oldest(wheel, tmp_path):
    oldest = os.environ.get("TORCHOPS_DS_TEST_OLDEST_PYTHON")  # one that has torch 2.11 already
    oldest = oldest or python_with("torch==2.11.*", tmp_path / "old")
    versions = [smoke_test(python, wheel, tmp_path) for python in (sys.executable, oldest)]
    assert versions[0] != versions[1] and versions[1].startswith("2.11")


def test_the_wheel_on_conda_forges_python(wheel, tmp_path):
    """It is built against an old C library, and brings its own C++ one."""
    if shutil.which("micromamba") is None:
        pytest.skip("needs micromamba")
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    run(
        ["micromamba", "create", "-y", "-p", tmp_path / "conda", "-c", "conda-forge", python, "pip"]
    )
    conda = python_with("torch", tmp_path / "conda")
    assert smoke_test(conda, wheel, tmp_path)


def test_pip_install_of_a_folder(clone, tmp_path):
    assert smoke_test(sys.executable, clone, tmp_path, "--no-build-isolation")


def test_pip_install_from_git_in_an_isolated_build(tmp_path):
    assert smoke_test(sys.executable, f"git+{ROOT.as_uri()}", tmp_path)


@pytest.fixture(scope="module")
def no_toolkit(tmp_path_factory):
    """The environment of a machine whose nvcc is gone."""
    folder = tmp_path_factory.mktemp("no toolkit")
    (nvcc := folder / "nvcc").write_text("#!/bin/sh\nexit 127\n")
    nvcc.chmod(0o755)
    return {"CUDA_HOME": str(folder), "PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": ""}


@pytest.mark.parametrize("source", ["git", "make dist"])
def test_without_a_toolkit_a_new_environment_gets_the_cuda_kernels(no_toolkit, tmp_path, source):
    wanted = f"git+{ROOT.as_uri()}"
    if source == "make dist":
        run(["git", "clone", ROOT, clone := tmp_path / "clone"])
        run(["make", "dist"], cwd=clone, env=no_toolkit, timeout=3600)
        (wanted,) = clone.glob("dist/*manylinux*.whl")
    run_python("-m", "venv", tmp_path / "new")
    python, place = tmp_path / "new/bin/python", {"cwd": tmp_path, "env": no_toolkit}
    run([python, "-m", "pip", "install", "--no-compile", wanted], **place, timeout=3600)
    report = run([python, "-m", "torchops_ds", "report"], **place).stdout
    assert re.search(r"CUDA kernels +built with CUDA \d", report) and "portable" not in report
    run([python, "-c", *blocks(ROOT / "README.md", "python")], **place)


def test_a_toolkit_for_cuda_12_serves(clone, tmp_path):
    if shutil.which("micromamba") is None:
        pytest.skip("needs micromamba")
    packages = [f"cuda-{name}=12.6" for name in ("nvcc-impl", "cudart-static", "cudart-dev")]
    run(["micromamba", "create", "-y", "-p", tmp_path / "cuda", "-c", "conda-forge", *packages])
    env = {"CUDA_HOME": str(tmp_path / "cuda"), "TORCH_CUDA_ARCH_LIST": "8.0", "PYTHONPATH": ""}
    run(["make", "build", f"PYTHON={sys.executable}"], cwd=clone, env=env, timeout=1800)
    report = run_python("-m", "torchops_ds", "report", cwd=clone, env=env).stdout
    assert "built with CUDA 12.6 for 8.0" in report
