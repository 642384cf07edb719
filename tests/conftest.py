import contextlib
import os

# Test processes run side by side, and OpenMP threads that spin while they wait starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from tests.support import kernels, products

with contextlib.suppress(ModuleNotFoundError):  # `make gpu-check` does without
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")

# Each gives a torch.device. In rising order of cost:
device = kernels.kernel_fixture(kernels.DEVICES)  # the kernels that users get
back_end = kernels.kernel_fixture(kernels.BACK_ENDS)  # and the portable ones
every_kernel = kernels.kernel_fixture(kernels.EVERY_KERNEL)  # and each instruction set


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def products_of_no_particular_cpu():
    with products.products_in(products.DEFAULT):
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
