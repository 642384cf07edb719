"""Runs nvcc's PTX on the CPU, in a process of its own. The quick tests are in ptx/cases.py."""

import pytest

from tests.support.process import run_python

pytestmark = pytest.mark.usefixtures("cuda_library")


def assert_passes(*arguments, architecture=""):
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHOPS_DS_TEST_DEVICE": "cpu",
        "TORCHOPS_DS_TEST_PTX": architecture,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "tests.cuda.ptx.library"]
    assert " passed" in run_python(*command, *arguments, env=env, timeout=3600).stdout


def test_the_newest_ptx_matches_the_reference_and_planted_mistakes_are_caught():
    assert_passes("tests/cuda/ptx/cases.py")


@pytest.mark.slow
def test_so_does_that_of_every_other_architecture():
    from .ptx.build import ptx_files

    for architecture in [*ptx_files()][:-1]:
        assert_passes("tests/cuda/ptx/cases.py", architecture=architecture)


@pytest.mark.slow
def test_every_test_that_takes_a_device_passes():
    assert_passes("-p", "tests.cuda.gpu_check.plugin")
