"""What nvcc makes of the kernels, with the flags of the real build."""

import re

import pytest

from tests.support.process import ROOT, run
from torchops_ds._declarations import KERNELS


def accesses():
    """For a pattern of each pass's symbol, how many operands it loads and stores."""
    yield "GradSquares", (4, 0)  # four vectors of its one at once
    for rule in KERNELS.values():
        name, states = rule.name.title().replace("_", ""), len(rule.states)
        if rule.factored:
            name = f"AdafactorPasses.{{0,6}}{len(name)}{name}ELb.EE"
            yield f"{name}7Measure", (2, 0)
            yield f"{name}6Update", (2 + states, 1 + states)
        elif rule.only_measures:
            yield f"{name}7Measure", (2 + states, 1)
        elif rule.two_passes:
            yield f"{name}7Measure", (2 + states, states)
            yield f"{name}6Update", (1 + states, 1)
        else:
            reads_weight = rule.name != "muon_direction"
            yield f"{name}6Update", (reads_weight + 1 + states, 1 + states)


ACCESSES = dict(accesses())
WIDTHS = 4  # and those for encodings, whose accesses are narrower
SIXTEEN_BYTES = r"\.global(?:\.\w+)*\.(?:v4\.[bfu]32|v2\.[bfu]64)\s"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["9.0", "7.5", "8.0"])
def test_accesses_are_wide_and_nothing_spills(toolkit, architecture, tmp_path):
    options = ["-cubin", "--keep", "-Xptxas=-v", ROOT / "csrc/ops/cuda/launch.cu"]
    log = run([*toolkit.compile_command(architecture), *options], cwd=tmp_path).stderr
    assert "warning" not in log
    (path,) = tmp_path.glob("*.ptx")
    kernels = dict(
        re.findall(r"\.entry (\w+)\((.*?)^}", path.read_text(), re.DOTALL | re.MULTILINE)
    )

    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    assert len(frames) >= len(kernels) > len(ACCESSES) * WIDTHS
    assert set(frames) == {("0", "0", "0")}

    for name, code in kernels.items():
        assert not re.search(r"\b(atom|red)\.|\.local\b", code), name
    for rule, (loads, stores) in ACCESSES.items():
        passes = [
            code
            for name, code in kernels.items()
            if re.search(rf"Pass.*\d{rule}E.*WidthE[0-3]", name)
        ]
        assert len(passes) == WIDTHS
        for code in passes:
            assert len(re.findall(f"ld{SIXTEEN_BYTES}", code)) >= loads, rule
            assert len(re.findall(f"st{SIXTEEN_BYTES}", code)) >= stores, rule
            # What keeps the CPU's roundings: no contraction, shortcut or flush to zero.
            assert not re.search(r"\bfma\.|\.approx|\.ftz|\b(add|sub|mul)\.f(32|64)", code), rule
