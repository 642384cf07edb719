"""How the build finds a toolkit, and what it does without one that works."""

import importlib.metadata
import re

import pytest

from build_support import cuda, toolchain, toolkit
from build_support.ninja_file import NinjaFile
from tests.support.process import ROOT, run_python


@pytest.mark.parametrize(
    ("architectures", "codes"),
    [
        (toolkit.Toolkit("", "12.6").default_architectures(), "sm_75 sm_80 sm_90 compute_90"),
        (
            toolkit.Toolkit("", "13.0").default_architectures(),
            "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120",
        ),
        ("8.6;9.0a; 12.0+PTX;", "sm_86 sm_90a sm_120 compute_120"),
        ("Hopper 9.0", "sm_90 compute_90"),
        ("Ampere+Tegra;Ampere+PTX", "sm_87 compute_87 sm_80 compute_80"),
    ],
)
def test_torch_cuda_arch_list(architectures, codes):
    expected = [f"-gencode=arch=compute_{c.split('_')[1]},code={c}" for c in codes.split()]
    assert toolkit.architecture_flags(architectures) == expected


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A torch and a toolkit of the given versions. Its nvcc compiles nothing."""

    def set_up(torch="'13.0'", nvcc="13.1", probe="exit 0", architectures="", on_pypi=()):
        (tmp_path / "version.py").write_text(f"cuda = {torch}")
        (tmp_path / "bin").mkdir()
        if nvcc:
            (tmp_path / "bin/nvcc").write_text(
                f'#!/bin/sh\ncase "$*" in\n--version) echo "tools, release {nvcc}, V0";;\n'
                f"*probe.cu*) {probe};;\n*--dryrun*) ;;\n"
                "*) echo unsupported GNU version; exit 1;;\nesac\n"
            )
            (tmp_path / "bin/nvcc").chmod(0o755)
        monkeypatch.setattr(toolchain, "torch_directory", lambda: tmp_path)
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name: on_pypi)
        monkeypatch.delenv("TORCHOPS_DS_CUDA", raising=False)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("CXX", "false")
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
        return NinjaFile(tmp_path / "build")

    return set_up


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"torch": "None"}, "has no CUDA"),
        ({"nvcc": None}, "found no .*bin/nvcc"),
        ({"nvcc": None}, r"for NVIDIA's own, run: pip install 'cuda-toolkit\[nvcc,cccl\]==13"),
        ({"nvcc": "11.8"}, "is of CUDA 11.8, and torch of CUDA 13.0"),
        ({"torch": "'12.8'"}, "is of CUDA 13.1, and torch of CUDA 12.8"),
        ({"architectures": "sm_90"}, "TORCH_CUDA_ARCH_LIST: expected .*, got 'sm_90'"),
        ({"probe": "echo Unsupported gpu architecture; exit 1"}, "Unsupported gpu architecture"),
        ({}, "the build with nvcc 13.1 failed"),
    ],
)
def test_a_toolchain_that_does_not_match_warns_unless_demanded(
    fault, reason, machine, monkeypatch, capsys
):
    plan = machine(**fault)
    monkeypatch.setenv("TORCHOPS_DS_CUDA", "1")
    with pytest.raises(SystemExit, match=reason) as failure:
        cuda.build(plan, [])

    monkeypatch.delenv("TORCHOPS_DS_CUDA")
    library, facts = cuda.build(plan, [])
    assert library is None and str(failure.value).endswith(facts["skipped"])
    warning = f"warning: torchops_ds is built without CUDA kernels: {facts['skipped']}\n"
    assert capsys.readouterr().err == warning


@pytest.mark.parametrize(
    ("case", "downloads"),
    [
        ({}, False),
        ({"nvcc": "12.6"}, False),
        ({"nvcc": None}, True),
        ({"nvcc": "11.8"}, True),
        ({"probe": "echo unsupported GNU version; exit 1"}, True),
        ({"nvcc": None, "torch": "None"}, False),
        ({"nvcc": None, "torch": "'12.8'"}, False),
    ],
)
def test_a_compiler_is_downloaded_only_if_that_helps(machine, monkeypatch, case, downloads):
    machine(**case)
    assert [each.partition("==")[0] for each in toolkit.requirements()] == [
        "cuda-toolkit[nvcc,cccl]"
    ] * downloads
    monkeypatch.setenv("TORCHOPS_DS_CUDA", "0")
    assert not toolkit.requirements()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_gets_one_message(system):
    program = "import runpy, sys, setuptools.command.build_ext\n"
    program += f"sys.platform = {system!r}; runpy.run_path('setup.py')"
    (line,) = run_python("-c", program, check=False).stderr.splitlines()
    assert line.startswith(f"torchops_ds builds only on Linux, and this system is {system}.")


def test_the_switch(machine, monkeypatch, capsys):
    plan = machine()
    monkeypatch.setenv("TORCHOPS_DS_CUDA", "0")
    assert cuda.build(plan, []) == (None, {"skipped": "TORCHOPS_DS_CUDA was 0"})
    assert not capsys.readouterr().err
    monkeypatch.setenv("TORCHOPS_DS_CUDA", "yes")
    with pytest.raises(SystemExit, match="expected 0, 1 or nothing, got 'yes'"):
        cuda.build(plan, [])


def test_the_advice_to_build_without_isolation_names_what_else_to_install():
    hidden = "import runpy, sys; sys.modules['pybind11'] = None; runpy.run_path('setup.py')"
    message = run_python("-c", hidden, check=False).stderr
    page = (ROOT / "docs/cuda.md").read_text()
    (line,) = re.findall(r"^requires = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    needed = set(re.findall(r'"([a-z]\w+)', line)) - {"torch", "cuda"}
    (command,) = re.findall(
        r"^pip install (.*)\npip install --no-build-isolation", page, re.MULTILINE
    )
    for text in (command, message.partition("pip install")[2]):
        assert set(re.findall(r"[a-z]\w+", text)) == needed
