"""The CUDA library, which is optional: see docs/cuda.md."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import toolchain
from .ninja_file import NinjaFile
from .toolchain import sources
from .toolkit import Toolkit, Unavailable

LIBRARY = "libtorchops_cuda.so"


def build(plan: NinjaFile, shared: Sequence[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Build the library if we can. Returns it, and what torchops_ds/_cuda.py should know."""
    switch = os.environ.get("TORCHOPS_DS_CUDA", "")
    if switch not in ("", "0", "1"):
        raise SystemExit(f"TORCHOPS_DS_CUDA: expected 0, 1 or nothing, got {switch!r}")
    if switch == "0":
        return None, {"skipped": "TORCHOPS_DS_CUDA was 0"}
    try:
        toolkit = Toolkit.find()
        library = _compile_and_link(plan, shared, toolkit)
    except Unavailable as reason:
        if switch == "1":
            raise SystemExit(f"TORCHOPS_DS_CUDA=1 demands the CUDA kernels, but {reason}") from None
        # Not warnings.warn, which a filter could turn into a failed install.
        print(f"warning: torchops_ds is built without CUDA kernels: {reason}", file=sys.stderr)
        return None, {"skipped": str(reason)}
    facts = {"cuda": toolkit.version, "architectures": toolkit.architectures()}
    return library, {"library": LIBRARY, **facts}


def _compile_and_link(plan: NinjaFile, shared: Sequence[Path], toolkit: Toolkit) -> Path:
    host = [*toolchain.compile_command(), *toolchain.torch_flags(), "-DUSE_CUDA"]
    # The tests run the PTX that this leaves beside the object file.
    keep = ["--keep", f"--keep-dir={plan.directory / 'csrc' / 'ops' / 'cuda'}"]
    device = [*toolkit.compile_command(), *keep]
    objects = [plan.compile(path, device) for path in sources("ops/cuda/*.cu")]
    objects += [
        plan.compile(path, host) for path in sources("ops/cuda/*.cpp", "registration/cuda.cpp")
    ]
    link = toolchain.link_command("-ltorch_cuda", *toolkit.runtime_flags())
    library = plan.link(LIBRARY, [*objects, *shared], [*link, "-Wl,--no-undefined"])
    try:
        plan.build(library)
    except subprocess.CalledProcessError as error:
        raise Unavailable(
            f"the build with nvcc {toolkit.version} failed (`pip install -v` shows its messages)"
        ) from error
    return library
