"""Builds the walk under the sanitizers, and runs pytest on it."""

import fcntl
import sys

from build_support import toolchain
from build_support.ninja_file import NinjaFile
from tests.support.process import ROOT, run, run_python

FOLDER = ROOT / "build" / "grid-walk"
LIBRARY = FOLDER / "libgrid_walk.so"

# The walk is built from a copy of the sources with these mistakes in it, all asleep until
# Controls.planted names one. That costs one compilation, not nine.
# Each has its file, the right text, the wrong text, and what must give it away.
MISTAKES = {
    "one element past the end": ("pass.h", "&& i < count", "&& i < count + {}", "memory around"),
    "one pack past the end": ("pass.h", "kReach <= count", "kReach <= count + {}", "memory around"),
    "one element too few in the plan": (
        "plan.cpp",
        "divide_up(slot.numel,",
        "divide_up(slot.numel - {},",
        "Mismatch",
    ),
    "a chunk given to the tensor before": ("plan.h", "<= chunk)", "<= chunk - {})", "Mismatch"),
    "one thread past a table": ("grid.h", "(i < count)", "(i < count + {})", "AddressSanitizer"),
    "one column too few in a sum": ("grid.h", "i < kColumns", "i < kColumns - {}", "Mismatch"),
    "one chunk too few in a sum": ("bookkeeping.h", "i < count", "i < count - {}", "Mismatch"),
    "half the alignment": ("access.h", "% kBytes)", "% (kBytes >> {}))", "misaligned address"),
}

_SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
_WRAPPED = [
    "aoti_torch_library_init_impl",
    "aoti_torch_device_type_cpu",
    "aoti_torch_get_device_index",
]


def _copy_with_mistakes():
    texts = {path.name: path.read_text() for path in toolchain.sources("ops/cuda/*")}
    for number, (name, right, wrong, _) in enumerate(MISTAKES.values(), 1):
        assert texts[name].count(right) == 1, (name, right)
        texts[name] = texts[name].replace(right, wrong.format(f"PLANTED({number})"))
    folder = FOLDER / "ops" / "cuda"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / name).write_text(text)


def _build():
    _copy_with_mistakes()
    plan = NinjaFile(FOLDER)
    command = [*toolchain.compile_command(), *toolchain.torch_flags(), "-O0"]
    checked = [*command, "-Og", "-g1", "-fno-strict-aliasing", f"-iquote{FOLDER}", *_SANITIZERS]
    objects = [
        plan.compile(ROOT / "tests/cuda/walk/host_device.cpp", checked),
        plan.compile(toolchain.CSRC / "registration/cuda.cpp", command),
    ]
    # What `make build` has compiled already.
    built = ROOT / "build" / f"native-{sys.implementation.cache_tag}"
    for path in toolchain.sources("ops/common/*.cpp", "ops/entries/*.cpp"):
        objects.append(built / f"{path.relative_to(ROOT)}.o")
    link = toolchain.link_command(*_SANITIZERS, *(f"-Wl,--wrap={name}" for name in _WRAPPED))
    plan.build(plan.link(LIBRARY.name, objects, link))


def run_pytest(*arguments, timeout=600):
    """In a process whose CPU kernels are the walk's."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _build()
    # AddressSanitizer must be first, and must find the C++ library as it starts.
    names = ["libasan.so", "libstdc++.so"]
    paths = [run([toolchain.cxx(), f"-print-file-name={name}"]).stdout.strip() for name in names]
    env = {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHOPS_DS_TEST_DEVICE": "cpu",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # With the default capture, a sanitizer's report would die with the process.
    options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-p", "tests.cuda.walk.library"]
    return run_python("-m", "pytest", *options, *arguments, env=env, timeout=timeout)
