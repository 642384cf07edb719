import os

import pytest

from torchops_ds import _cuda


@pytest.fixture(scope="session")
def toolkit():
    """Where there is one, the CUDA library must have been built with it."""
    from build_support.toolkit import Toolkit, Unavailable

    if os.environ.get("TORCHOPS_DS_CUDA") == "0":
        pytest.skip("TORCHOPS_DS_CUDA is 0")
    try:
        return Toolkit.find()
    except Unavailable as reason:
        assert os.environ.get("TORCHOPS_DS_CUDA") != "1", reason
        pytest.skip(str(reason))


@pytest.fixture
def cuda_library(toolkit):
    assert _cuda.kernels.register is not None, _cuda.kernels.description
