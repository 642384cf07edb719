"""`make gpu-check` must keep its evidence, as a GPU is hard to come by."""

from .gpu_check.stages import GpuCheck

PLANTED = """
import time, pytest

pytestmark = pytest.mark.parametrize("device", ["cpu"])

def test_that_fails(device):
    assert 6 * 7 == 41

def test_that_hangs(device):
    time.sleep(600)
"""


def test_a_hang_leaves_the_earlier_failures_and_its_own_place(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    check = GpuCheck(tmp_path / "out", is_a_rehearsal=True, seconds=12, processes=1)
    check.run_tests([tmp_path / "test_planted.py"])
    failures = (tmp_path / "out" / "failures.txt").read_text()
    assert "assert (6 * 7) == 41" in failures and "in test_that_hangs" in failures
    assert "ran out of time" in (tmp_path / "out" / "summary.txt").read_text()
