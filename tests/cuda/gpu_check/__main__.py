"""Builds, tests, sanitizes and times the CUDA kernels on a GPU, offline and within ten minutes."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from .commands import run_together

REQUIRED = ["torch", "setuptools", "ninja", "pybind11", "pytest", "numpy", "tqdm"]

SECONDS, SECONDS_FOR_BENCHMARKS = 570, 70

PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
PYTEST += ["--show-capture=no", "-p", "tests.cuda.gpu_check.plugin"]

# Every width, on the wide, the unaligned and the strided path, and tables of several launches.
SANITIZED = ["tests/cuda/test_on_gpu.py", "-k", "edges or strided or (offset and 1) or uploads"]
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]


class GpuCheck:
    def __init__(self, options):
        self.out, self.rehearsal = options.out, options.rehearse
        self.processes = options.processes
        self.start = time.monotonic()
        self.deadline = self.start + options.seconds
        self.device = "cpu" if self.rehearsal else "cuda"
        self.gpu_name = ""
        self.lines, self.passed = [], True

    def run(self, commands, reserve=0, **env):
        print(f"Running {', '.join(commands)}", flush=True)
        seconds = self.deadline - time.monotonic() - reserve
        env.update(TORCHOPS_DS_CUDA="1", TORCHOPS_DS_TEST_DEVICE=self.device, HF_HUB_OFFLINE="1")
        return run_together(commands, self.out, seconds, **env)

    def judge(self, name, outcome, words=None):
        good = outcome.status == 0
        if not good:
            print(f"--- the end of {self.out / name}.log\n{outcome.output[-3000:]}", flush=True)
        if outcome.status is None:
            words = "ran out of time"
        self.record(name, good, words or outcome.last_line())
        return good

    def record(self, stage, good, words):
        """At once, so that what comes later cannot lose it."""
        self.lines.append(f"{'ok' if good else 'FAIL':5}{stage:17}{words}")
        self.passed &= good
        print(f"[{time.monotonic() - self.start:3.0f} s] {self.lines[-1]}", flush=True)
        (self.out / "summary.txt").write_text("\n".join(self.lines) + "\n")

    def run_alone(self, name, *arguments):
        ((_, outcome),) = self.run({name: [sys.executable, *arguments]})
        return outcome if self.judge(name, outcome) else None

    def prepare(self):
        name = "'the CPU, as a rehearsal'" if self.rehearsal else "torch.cuda.get_device_name()"
        found = self.run_alone("device", "-c", f"import torch; print(torch.__version__, {name})")
        if not found or not self.run_alone("build", "setup.py", "-q", "build_ext", "--inplace"):
            return False
        self.gpu_name = found.last_line()
        ((_, report),) = self.run({"report": [sys.executable, "-m", "torchops_ds", "report"]})
        kernels = re.search(r"CUDA kernels +(built with .*)", report.output)
        return self.judge(
            "report", report if kernels else report._replace(status=1), kernels and kernels[1]
        )

    def test(self):
        count = self.processes
        commands = {f"tests-{i}": [*PYTEST, f"--share={i}/{count}"] for i in range(count)}
        commands["check"] = [sys.executable, "-m", "torchops_ds", "check", "--device", self.device]
        commands["library"] = [*PYTEST[:-2], "tests/cuda/test_cuda_library.py"]
        commands |= self.sanitizer_commands()
        # Each process would start a thread and a compiler for every core.
        narrow = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # A graph cached by an earlier run would pass by today's fake kernels.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            env = {**narrow, "TORCHINDUCTOR_CACHE_DIR": cache}
            texts = ""
            for name, outcome in self.run(commands, SECONDS_FOR_BENCHMARKS, **env):
                texts += outcome.output
                if name in SANITIZER_TOOLS and "Device not supported" in outcome.output:
                    self.record(name, True, "NOT RUN: compute-sanitizer refused the device")
                else:
                    self.judge(name, outcome)
        for package, count in Counter(re.findall(r"left out for want of (\w+)", texts)).items():
            self.record("tests", True, f"NOT RUN: {count} that need {package}")

    def sanitizer_commands(self):
        if self.rehearsal:
            return {"sanitizer-subset": [*PYTEST, *SANITIZED]}
        toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")
        if program is None:
            self.record("sanitizer", False, "found no compute-sanitizer")
            return {}
        # With torch's cache, an access out of bounds would land in memory that is allocated.
        start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--error-exitcode=1"]
        start += ["--launch-timeout=0", "--report-api-errors=no"]
        return {tool: [*start, f"--tool={tool}", *PYTEST, *SANITIZED] for tool in SANITIZER_TOOLS}

    def benchmark(self):
        rounds = "--rounds=2" if self.rehearsal else "--rounds=15"
        outcome = self.run_alone("benchmarks", "-m", "benchmarks", "gpu", rounds, "--out", self.out)
        if outcome is None:
            return
        print(outcome.output)
        for comparison in json.loads((self.out / "results.json").read_text())["comparisons"]:
            for peer, figures in comparison["contenders"].items():
                ratio, target = figures["ratio"], figures["target"]
                if target:
                    words = f"{comparison['title']}: {peer}: {ratio:.2f}, target {target:.2f}"
                    binding = "H100" in self.gpu_name
                    words += "" if binding else " on an H100"
                    self.record("speed", ratio >= target or not binding, words)

    def summarize(self):
        subject = "the rehearsal, which ran no CUDA kernel" if self.rehearsal else "gpu-check"
        print("", *self.lines, sep="\n")
        self.record("in all", self.passed, f"{subject}; the logs are in {self.out}")
        return self.passed


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run what needs no GPU, on the CPU")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="for the logs")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the limit for all stages")
    half = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--processes", type=int, default=half, help="that share the tests")
    options = parser.parse_args()
    if options.processes < 1:
        parser.error(f"--processes: expected at least 1, got {options.processes}")
    if missing := [name for name in REQUIRED if importlib.util.find_spec(name) is None]:
        sys.exit(f"gpu-check installs nothing, and {sys.executable} lacks {', '.join(missing)}")
    options.out.mkdir(parents=True, exist_ok=True)
    check = GpuCheck(options)
    if check.prepare():
        check.test()
        check.benchmark()
    sys.exit(0 if check.summarize() else 1)


if __name__ == "__main__":
    main()
