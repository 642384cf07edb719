"""Stock DeepSpeed trains on our modules, with no compiler. The jobs are in jobs.py."""

import pytest

from .jobs import HALFWAY
from .support import run_jobs

# A job, the same training without DeepSpeed, and the ops of which one must have run.
FLOAT32_JOBS = {
    "adam": ("unfused_adam", {"multi_tensor_adam"}),
    "lion": ("unfused_lion", {"multi_tensor_lion"}),
    "lamb": ("unfused_lamb", {"lamb"}),
    "offload_adam": ("unfused_adam", {"adam_update"}),
    "offload_lion": ("unfused_lion", {"multi_tensor_lion"}),
    "offload_stage3": ("unfused_adam_clipped", {"adam_update", "fused_adam_"}),
}
FLOAT32, BFLOAT16 = 1e-4, 5e-3  # how far losses may differ; a step moves them by 0.01 to 0.3


def assert_losses(report, expected, tolerance=FLOAT32, start=0):
    assert report["losses"] == pytest.approx(expected["losses"][start:], abs=tolerance)


def resuming(folder, *jobs):
    return [f"{job}@{folder / job / 'checkpoint'}" for job in jobs]


# DeepSpeed names swap files by a count of all parameters that the process has seen, so a job on
# NVMe comes first wherever a checkpoint is involved.


@pytest.mark.slow
def test_training_and_resuming_on_one_rank(tmp_path):
    unfused = {twin for twin, _ in FLOAT32_JOBS.values()} | {"unfused_adam_restarted"}
    first = run_jobs(tmp_path / "first", "nvme", *FLOAT32_JOBS, *sorted(unfused))
    for job, (twin, ops) in FLOAT32_JOBS.items():
        assert_losses(first[job], first[twin])
        assert ops & set(first[job]["ops"]), job

    assert_losses(first["nvme"], first["unfused_adam"], BFLOAT16)
    assert first["nvme"]["ops"] == ["adam_update"]
    written = [name for name, has_data in first["nvme"]["swap_files"].items() if has_data]
    for kind in ("_param.", "exp_avg-", "exp_avg_sq-", "_gradient_"):
        assert any(kind in name for name in written), written

    jobs = resuming(tmp_path / "first", "nvme", "adam", "offload_adam")
    second = run_jobs(tmp_path / "second", *jobs)
    for job in ("adam", "offload_adam"):
        assert_losses(second[f"{job}_resumed"], first[job], 0, HALFWAY)
    # From NVMe, DeepSpeed brings back the weights and not Adam's state, on its own ops too.
    assert second["nvme_resumed"]["losses"][0] == first["nvme"]["losses"][HALFWAY]
    assert_losses(second["nvme_resumed"], first["unfused_adam_restarted"], BFLOAT16, HALFWAY)


@pytest.mark.slow
def test_zenflow_overlaps_its_step_in_our_worker(tmp_path):
    reports = run_jobs(tmp_path, "zenflow_sequential", "zenflow")
    assert reports["zenflow_sequential"]["ops"] == ["adam_update"]
    overlapped = reports["zenflow"]
    assert "zenflow_adam" in overlapped["worker_threads"]
    assert overlapped["ops"] == []  # the trainer took no step itself
    assert overlapped["losses"][-1] < overlapped["losses"][0] - 0.3
    assert overlapped["stale_copy_written"]


@pytest.mark.slow
def test_offload_on_two_ranks(tmp_path):
    reports = run_jobs(tmp_path, "offload_adam", "nvme", "unfused_adam", ranks=2)
    assert_losses(reports["offload_adam"], reports["unfused_adam"])
    assert_losses(reports["nvme"], reports["unfused_adam"], BFLOAT16)
    assert reports["offload_adam"]["ops"] == reports["nvme"]["ops"] == ["adam_update"]


@pytest.mark.slow
def test_our_class_with_offloaded_gradients_under_zero_on_two_ranks(tmp_path):
    reports = run_jobs(tmp_path, "ours_stage1", "ours_stage2", "unfused_adam", ranks=2)
    for job in ("ours_stage1", "ours_stage2"):
        assert_losses(reports[job], reports["unfused_adam"])


@pytest.mark.slow
def test_against_deepspeed_on_its_own_ops(tmp_path):
    """Needs a compiler and libaio. On the CPU, DeepSpeed 0.19.8 has no fused Lion or LAMB."""
    saving = ["nvme", "adam", "offload_adam"]
    jobs = [*saving, "offload_lion", "offload_stage3"]
    jobs += ["zenflow_sequential", "zenflow", "zenflow_warm_up"]
    stock = run_jobs(tmp_path / "stock", *jobs, stock=True)
    ours = run_jobs(tmp_path / "ours", *jobs)
    resumed = resuming(tmp_path / "stock", *saving)
    stock |= run_jobs(tmp_path / "stock_resumed", *resumed, stock=True)
    ours |= run_jobs(tmp_path / "ours_resumed", *resumed)
    for job, report in stock.items():
        assert report["ops"] == [] and "zenflow_adam" not in report.get("worker_threads", [])
        assert_losses(ours[job], report, BFLOAT16 if "nvme" in job else FLOAT32)
