"""examples/finetune.py --swap-dir."""

import importlib
import sys

import pytest
import torch

from tests.support.process import ROOT, run_python

TINY = ["--model", "tiny", "--steps", "6", "--device", "cpu"]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("finetune")

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["finetune.py", *TINY, *map(str, arguments)])
        module.main()

    return main


def test_every_loss_is_the_same(demo, disk, monkeypatch, capsys):
    losses, files = [], []

    def record_instead(function, disable, **_):
        def run(*arguments):
            if (loss := function(*arguments)) is not None:
                losses.append(loss.item())
                files.extend(file.read_bytes() for file in disk.iterdir())
            return loss

        return function if disable else run

    monkeypatch.setattr(torch, "compile", record_instead)
    demo()
    demo("--swap-dir", disk)
    assert losses[:6] == losses[6:] and losses[5] < losses[0]
    assert len(set(files)) == 6


def test_bad_flags(demo, disk, capsys):
    (disk / "file").touch()
    with pytest.raises(SystemExit):
        demo("--swap-dir", disk / "file")
    assert "error: --swap-dir: " in capsys.readouterr().err


@pytest.mark.slow
def test_the_compiled_demo_reports_the_same_losses(disk):
    outputs = [
        run_python("examples/finetune.py", *TINY, *flags).stdout.splitlines()
        for flags in ([], ["--swap-dir", disk])
    ]
    plain, swapped = (lines[2].split(",")[0] for lines in outputs)
    assert plain.startswith("FusedAdamW: held-out loss") and plain == swapped
    assert not list(disk.iterdir())
