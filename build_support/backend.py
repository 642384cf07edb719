"""Setuptools' build back end, which also asks for NVIDIA's compiler where the machine has none.

`python -m build_support.backend` prints those requirements, for a build without isolation.
"""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def _toolkit() -> list[str]:
    from .toolkit import requirements

    return requirements()


# Setuptools' own hook runs setup.py first, which stops on a system that we do not support.
def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_toolkit()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_editable(config_settings), *_toolkit()]


if __name__ == "__main__":
    print(*_toolkit())
