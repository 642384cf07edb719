"""Builds the native libraries with ninja; everything else is declared in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit(
        f"torchops_ds builds only on Linux, and this system is {sys.platform}. On Windows, install "
        "it within WSL 2. On macOS, use a Linux container."
    )

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

try:
    from build_support.libraries import build_libraries
except ModuleNotFoundError as error:
    sys.exit(
        f"{error}. Without build isolation, first run: pip install 'setuptools>=77' ninja pybind11"
    )


class BuildWithNinja(build_ext):
    def run(self) -> None:
        extension = Path(self.get_ext_fullpath("torchops_ds._C")).resolve()
        # One fixed folder keeps in-place builds incremental under `pip install -e`, too.
        build_libraries(extension, ROOT / "build" / f"native-{sys.implementation.cache_tag}")
        fakes = extension.parent / "meta"
        if self.inplace and not fakes.is_symlink():
            fakes.symlink_to("../meta")


packages = find_packages(include=["torchops_ds*"], exclude=["torchops_ds.meta"])
setup(
    packages=[*packages, "torchops_ds.meta"],
    package_dir={"torchops_ds": "torchops_ds", "torchops_ds.meta": "meta"},
    package_data={"torchops_ds": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=[Extension("torchops_ds._C", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)
