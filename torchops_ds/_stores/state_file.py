"""Scratch files for optimizer state. Each is removed when the last reference to it goes."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from urllib.parse import quote

from ..swap._memory import byte_tensor
from .memory import Pack

_SUFFIX = ".swap"


def _prefix() -> str:
    # With the host's name, because a network file system may keep locks on each host apart.
    return f"torchops_ds@{quote(os.uname().nodename, safe='')}@"


class StateFile(Pack):
    """`size` bytes of zeros, allocated at once."""

    def __init__(self, directory: Path, size: int) -> None:
        _remove_abandoned(directory)
        _check_space(directory, size)
        self._descriptor, self.name = tempfile.mkstemp(_SUFFIX, _prefix(), directory)
        self._remove = weakref.finalize(self, _remove, self._descriptor, self.name, os.getpid())
        try:
            with contextlib.suppress(OSError):  # without locks, nobody can take it for abandoned
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.posix_fallocate(self._descriptor, 0, size)
            self.mapping = byte_tensor(mmap.mmap(self._descriptor, size)).untyped_storage()
        except OSError as error:
            self._remove()
            raise OSError(error.errno, error.strerror, self.name) from None
        # By descriptor, so that the run survives a cleaner of temporary files.
        self.path = f"/proc/self/fd/{self._descriptor}".encode()
        super().__init__(self.mapping)

    def remove(self) -> None:
        """The space is given back when the last tensor over it goes."""
        self.path = b""  # the descriptor's number may soon be another file's
        del self.mapping
        self._remove()

    def check_size(self) -> None:
        """Touching a mapped page that somebody has cut off would kill the process."""
        if (size := os.fstat(self._descriptor).st_size) < self.size:
            detail = f"expected a file of {self.size} bytes, got {size}"
            raise OSError(errno.ENODATA, f"{os.strerror(errno.ENODATA)} ({detail})", self.name)


def _check_space(directory: Path, size: int) -> None:
    """An allocation that cannot succeed would first fill the disk for everybody else."""
    usage = shutil.disk_usage(directory)
    if usage.total > 0 and usage.free < size:
        detail = f"the optimizer's state needs {size} bytes, and {usage.free} are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({detail})", str(directory))


def _remove(descriptor: int, name: str, owner: int) -> None:
    try:
        if os.getpid() == owner:
            Path(name).unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def _remove_abandoned(directory: Path) -> None:
    """The files of killed processes. An owner takes its lock while the file is still empty."""
    for path in directory.glob(f"{_prefix()}*{_SUFFIX}"):
        with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > 0:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
