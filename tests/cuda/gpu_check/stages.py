"""The stages, in the order of what they teach. Each result is on the disk as soon as it is known.

A run writes at most eight files: summary.txt, failures.txt, results.json and a log for each stage.
"""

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
from .plugin import FAILURES

STAGES = ["first", "kernels", "classes", "sanitizer", "speed"]

PLAIN_PYTEST = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]
PYTEST = [*PLAIN_PYTEST, "--show-capture=no", "-p", "tests.cuda.gpu_check.plugin"]
OF_THE_KERNELS = ["tests/cuda", "tests/ops"]

# Every width, on the wide, the unaligned and the strided path, and tables of several launches.
SANITIZED = ["tests/cuda/test_on_gpu.py", "-k", "edges or strided or (offset and 1) or uploads"]
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]

_DESCRIBE_THE_GPU = """import torch
print(torch.__version__, torch.cuda.get_device_name(), "%d.%d" % torch.cuda.get_device_capability())
"""
_DESCRIBE_THE_CPU = "import torch; print(torch.__version__, 'the CPU, in place of a GPU of 9.0')"


class GpuCheck:
    def __init__(self, out, is_a_rehearsal, seconds, processes):
        self._out, self._is_a_rehearsal = out.absolute(), is_a_rehearsal
        self._seconds, self._processes = seconds, processes
        self._device = "cpu" if is_a_rehearsal else "cuda"
        self._start = time.monotonic()
        self._stage, self._deadline = STAGES[0], self._start + seconds
        self._lines, self._passed = [], True
        self._env = {"TORCHOPS_DS_CUDA": "1", "TORCHOPS_DS_TEST_DEVICE": self._device}
        self._env |= {"HF_HUB_OFFLINE": "1", FAILURES: str(self._out / "failures.txt")}
        out.mkdir(parents=True, exist_ok=True)
        for name in ("failures.txt", "results.json", *(f"{stage}.log" for stage in STAGES)):
            (out / name).unlink(missing_ok=True)

    def run_stages(self, stages):
        """The build counts towards the time of the first. Returns whether all was right."""
        self._stage = stages[0]
        for stage in stages if self._build() else ():
            self._stage = stage
            getattr(self, f"_{stage}")()
            self._deadline = time.monotonic() + self._seconds
        subject = "the rehearsal, which ran no CUDA kernel" if self._is_a_rehearsal else "gpu-check"
        print("", *self._lines, sep="\n")
        verdict = "ok" if self._passed else "FAIL"
        self._record(verdict, "in all", f"{subject}; the logs are in {self._out}")
        return self._passed

    def run_tests(self, arguments, others=None):
        """In shares, side by side with the `others`."""
        count = self._processes
        commands = {
            f"tests-{i}": [*PYTEST, f"--share={i}/{count}", *arguments] for i in range(count)
        }
        self._run_side_by_side({**commands, **(others or {})})

    def _build(self):
        program = _DESCRIBE_THE_CPU if self._is_a_rehearsal else _DESCRIBE_THE_GPU
        if not (found := self._run_alone("device", "-c", program)):
            return False
        own = found.last_line().split()[-1]  # each further architecture takes half a minute
        self._env["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or own
        if not self._run_alone("build", "setup.py", "-q", "build_ext", "--inplace"):
            return False
        ((_, report),) = self._run({"report": [sys.executable, "-m", "torchops_ds", "report"]})
        kernels = re.search(r"CUDA kernels +(built with .*)", report.output)
        outcome = report if kernels else report._replace(status=1)
        return self._judge("report", outcome, kernels and kernels[1])

    def _first(self):
        self._run_alone("training", "-m", "tests.cuda.gpu_check.training", self._device)
        self._time("--only", "7 bytes")

    def _kernels(self):
        others = {"check": [sys.executable, "-m", "torchops_ds", "check", "--device", self._device]}
        others["library"] = [*PLAIN_PYTEST, "tests/cuda/test_cuda_library.py"]
        self.run_tests(OF_THE_KERNELS, others)

    def _classes(self):
        self.run_tests([f"--ignore={folder}" for folder in OF_THE_KERNELS])

    def _sanitizer(self):
        toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")
        # With torch's cache, an access out of bounds would land in memory that is allocated.
        start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--error-exitcode=1"]
        start += ["--launch-timeout=0", "--report-api-errors=no"]
        if self._is_a_rehearsal:
            self._run_side_by_side({"its tests": [*PYTEST, *SANITIZED]})
        elif program is None:
            self._record("FAIL", "sanitizer", "found no compute-sanitizer")
        else:
            self._run_side_by_side(
                {tool: [*start, f"--tool={tool}", *PYTEST, *SANITIZED] for tool in SANITIZER_TOOLS}
            )

    def _speed(self):
        self._time()

    def _time(self, *arguments):
        """A missed target says nothing of correctness, and so fails nothing."""
        rounds = "--rounds=2" if self._is_a_rehearsal else "--rounds=15"
        with tempfile.TemporaryDirectory() as folder:
            self._run_alone(
                "benchmarks", "-m", "benchmarks", "gpu", rounds, *arguments, "--out", folder
            )
            if not (results := Path(folder, "results.json")).exists():
                return
            comparisons = json.loads(Path(shutil.copy(results, self._out)).read_text())[
                "comparisons"
            ]
        for comparison in comparisons:
            (_, ours), *peers = comparison["contenders"].items()
            self._record(
                "", "time", f"{comparison['title']}: {ours['median_seconds'] * 1e3:.3g} ms"
            )
            for peer, figures in ((peer, figures) for peer, figures in peers if figures["target"]):
                ratio, target = figures["ratio"], figures["target"]
                words = f"  {peer}: {ratio:.2f}, for an H100's target of {target:.2f}"
                self._record("met" if ratio >= target else "MISS", "time", words)

    def _run(self, commands, **env):
        print(f"Running {', '.join(commands)}", flush=True)
        for name, outcome in run_together(commands, self._deadline, **self._env, **env):
            with (self._out / f"{self._stage}.log").open("a") as log:
                log.write(f"===== {name}\n{outcome.output}\n")
            yield name, outcome

    def _run_alone(self, name, *arguments):
        ((_, outcome),) = self._run({name: [sys.executable, *arguments]})
        return outcome if self._judge(name, outcome) else None

    def _run_side_by_side(self, commands):
        # Each process would start a thread and a compiler for every core.
        env, left_out = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}, Counter()
        # A graph cached by an earlier run would pass by today's fake kernels.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            for name, outcome in self._run(commands, **env, TORCHINDUCTOR_CACHE_DIR=cache):
                left_out.update(re.findall(r"left out for want of (\w+)", outcome.output))
                if name in SANITIZER_TOOLS and "Device not supported" in outcome.output:
                    self._record("", name, "NOT RUN: compute-sanitizer refused the device")
                else:
                    self._judge(name, outcome)
        for package, count in left_out.items():
            self._record("", "tests", f"NOT RUN: {count} that need {package}")

    def _judge(self, name, outcome, words=None):
        if not (is_good := outcome.status == 0):
            print(end := f"===== the end of {name}\n{outcome.output[-12000:]}\n", flush=True)
            with (self._out / "failures.txt").open("a") as failures:
                failures.write(end)
        words = "ran out of time" if outcome.status is None else words or outcome.last_line()
        self._record("ok" if is_good else "FAIL", name, words)
        return is_good

    def _record(self, verdict, name, words):
        seconds = time.monotonic() - self._start
        self._lines.append(f"{seconds:5.0f} s  {verdict:5}{self._stage:10}{name:11}{words}")
        self._passed &= verdict != "FAIL"
        print(self._lines[-1], flush=True)
        (self._out / "summary.txt").write_text("\n".join(self._lines) + "\n")
