import contextlib

import pytest
import torch

from tests.support.training import OPTIMIZERS
from torchops_ds.optim import SwappedAdam
from torchops_ds.zenflow import AdamWorker


class PromptWorker(AdamWorker):
    """Its step is whole when it returns, like any other class's."""

    def step(self, **options):
        self.submit(**options)
        self.wait()


@pytest.fixture(params=[*OPTIMIZERS, SwappedAdam, PromptWorker], ids=lambda kind: kind.__name__)
def any_class(request, tmp_path):
    """Every optimizer class, as a function of FusedAdam's arguments."""
    with contextlib.ExitStack() as resources:

        def make(*arguments, **options):
            if request.param is SwappedAdam:
                options.update(swap_dir=tmp_path, buffer_bytes=1 << 20)
            optimizer = request.param(*arguments, **options)
            resources.callback(getattr(optimizer, "close", lambda: None))
            return optimizer

        yield make


@pytest.fixture(params=["eager", "fullgraph"])
def prepare(request, fresh_compiler):
    """Gives an optimizer a compiled step, or leaves it alone."""

    def prepare(optimizer):
        if request.param == "fullgraph":
            optimizer.step = torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")
        return optimizer

    return prepare
