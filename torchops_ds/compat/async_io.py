"""DeepSpeed's `async_io` module. Files are raw bytes, and every failure is an OSError."""

import collections
import contextlib
import errno
import fcntl
import os
import threading
import weakref
from typing import Any, NamedTuple

import torch

from .. import _C
from .._checks import refuse
from .._interrupts import deferred_interrupt
from ..swap import _memory as memory
from ..swap._arguments import PathArgument, Settings, encoded_path, whole_number
from ..swap._checks import check_readable, check_writable
from ..swap._exit import failing_the_process
from .pin_memory import pin_handle

__all__ = ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy"]


class _Pending(NamedTuple):
    request: _C.IoRequest
    # For a read through host memory: the caller's tensor, and where the bytes arrive.
    copy_back: tuple[torch.Tensor, torch.Tensor] | None
    # For a read in place: the caller's tensor, which needs a new version.
    filled: torch.Tensor | None


class aio_handle(pin_handle):
    """Reads and writes tensors in parallel, in place if they are contiguous and on the CPU.

    An asynchronous call's buffer belongs to the handle until `wait()`. The settings are explained
    in docs/reference/swap.md; `num_threads` is the older name of `intra_op_parallelism`.
    """

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int | None = None,
        *,
        num_threads: int | None = None,
    ) -> None:
        threads = {intra_op_parallelism, num_threads} - {None} or {1}
        if len(threads) > 1:
            expected = f"the same as intra_op_parallelism ({intra_op_parallelism})"
            refuse("aio_handle", "num_threads", expected, num_threads)
        self._settings = Settings(
            block_size, queue_depth, single_submit, overlap_events, threads.pop() or 0
        ).checked("aio_handle")
        self._engine = _C.IoEngine(self._settings.native())
        self._pending: collections.deque[_Pending] = collections.deque()
        self._waiting = threading.RLock()
        weakref.finalize(self, _finish_abandoned, self._engine, self._pending)

    def get_block_size(self) -> int:
        return self._settings.block_size

    def get_queue_depth(self) -> int:
        return self._settings.queue_depth

    def get_single_submit(self) -> bool:
        return self._settings.single_submit

    def get_overlap_events(self) -> bool:
        return self._settings.overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._settings.intra_op_parallelism

    get_thread_count = get_intra_op_parallelism

    def get_alignment(self) -> int:
        """What DeepSpeed pads its buffers to. The handle itself takes any size."""
        return 512 * self._settings.intra_op_parallelism

    def read(
        self, buffer: torch.Tensor, filename: PathArgument, validate: bool, file_offset: int = 0
    ) -> int:
        """Block until `buffer` is filled, leaving pending requests to `wait()`. Returns 0."""
        return self._alone(self._start("read", False, buffer, filename, validate, file_offset))

    def write(
        self, buffer: torch.Tensor, filename: PathArgument, validate: bool, file_offset: int = 0
    ) -> int:
        """Block until `buffer` is written, leaving pending requests to `wait()`. Returns 0."""
        return self._alone(self._start("write", True, buffer, filename, validate, file_offset))

    def pread(
        self,
        buffer: torch.Tensor,
        filename: PathArgument,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keyword: bool,
    ) -> int:
        """`async_pread` or `sync_pread`, and then a comparison with the file if `validate`."""
        then = self._later if _is_async("pread", async_, keyword) else self._now
        return then(self._start("pread", False, buffer, filename, validate, file_offset))

    def pwrite(
        self,
        buffer: torch.Tensor,
        filename: PathArgument,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keyword: bool,
    ) -> int:
        """`async_pwrite` or `sync_pwrite`, and then a comparison with the file if `validate`."""
        then = self._later if _is_async("pwrite", async_, keyword) else self._now
        return then(self._start("pwrite", True, buffer, filename, validate, file_offset))

    def sync_pread(self, buffer: torch.Tensor, filename: PathArgument, file_offset: int = 0) -> int:
        """Read, then `wait()`. Returns 1 plus the number of requests that were pending."""
        return self._now(self._start("sync_pread", False, buffer, filename, False, file_offset))

    def sync_pwrite(
        self, buffer: torch.Tensor, filename: PathArgument, file_offset: int = 0
    ) -> int:
        """Write, then `wait()`. Returns 1 plus the number of requests that were pending."""
        return self._now(self._start("sync_pwrite", True, buffer, filename, False, file_offset))

    def async_pread(
        self, buffer: torch.Tensor, filename: PathArgument, file_offset: int = 0
    ) -> int:
        """Start a read. Returns 0."""
        return self._later(self._start("async_pread", False, buffer, filename, False, file_offset))

    def async_pwrite(
        self,
        buffer: torch.Tensor,
        filename: PathArgument | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        """Start a write to a path, or to a descriptor, which stays the caller's. Returns 0."""
        if fd is not None and filename is not None:
            refuse("async_pwrite", "fd", "a filename or a descriptor", "both")
        target = filename if fd is None else fd
        if not isinstance(target, int):
            return self._later(
                self._start("async_pwrite", True, buffer, target, False, file_offset)
            )
        path = _path_of_descriptor(target)
        options = {"name": os.fsencode(os.readlink(path)), "descriptor": target}
        return self._later(
            self._start("async_pwrite", True, buffer, path, False, file_offset, **options)
        )

    def wait(self) -> int:
        """Wait for every pending request. Returns their number, or raises the first failure."""
        return self._now()

    def _start(
        self,
        op: str,
        write: bool,
        buffer: torch.Tensor,
        filename: PathArgument | None,
        validate: bool,
        file_offset: int,
        **options: Any,
    ) -> _Pending:
        _check_buffer(op, "buffer", buffer, written=not write)
        path = encoded_path(op, "filename", filename)
        offset = whole_number(op, "file_offset", file_offset, 0)
        plain, copy_back = buffer, None
        if buffer.nbytes and not memory.is_plain(buffer):
            if write:
                plain = memory.host_copy(buffer)
            else:
                plain = memory.shaped_like(memory.aligned_bytes(buffer.nbytes), buffer)
                copy_back = buffer.detach(), plain
        request = memory.submit(
            self._engine, write, plain, path, offset, validate=bool(validate), **options
        )
        return _Pending(request, copy_back, None if write or copy_back else buffer)

    def _later(self, pending: _Pending) -> int:
        self._pending.append(pending)
        return 0

    def _now(self, *own: _Pending) -> int:
        """`own` was never queued, so another thread's wait() cannot take its failure."""
        # Another thread may have taken this one's strided read, and still be copying it back.
        with contextlib.nullcontext() if self._engine.inherited else self._waiting:
            return _finish(self._engine, [*_take_all(self._pending), *own])

    def _alone(self, pending: _Pending) -> int:
        _finish(self._engine, [pending])
        return 0


def _is_async(op: str, positional: bool | None, keyword: dict[str, bool]) -> bool:
    """DeepSpeed's name for the argument is `async`, which Python reserves."""
    if positional is None and list(keyword) == ["async"]:
        return keyword["async"]
    if positional is None or keyword:
        raise TypeError(f"{op}: expected the argument async once, got keywords {list(keyword)}")
    return positional


def _check_buffer(op: str, name: str, buffer: torch.Tensor, written: bool) -> None:
    if not isinstance(buffer, torch.Tensor):
        refuse(op, name, "a tensor", type(buffer).__name__)
    (check_writable if written else check_readable)(op, name, buffer)
    if buffer.is_meta or (buffer.numel() and not buffer.data_ptr()):
        got = f"a {type(buffer).__name__} without any on {buffer.device}"
        refuse(op, name, "a tensor that holds data", got)
    memory.check_backed(op, name, buffer)


def _path_of_descriptor(fd: int) -> str:
    if fd < 0 or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, f"descriptor {fd} is not open for writing")
    return f"/proc/self/fd/{fd}"


def _take_all(pending: collections.deque[_Pending]) -> list[_Pending]:
    """Each entry goes to exactly one of the threads that wait."""
    taken = []
    with contextlib.suppress(IndexError):
        for _ in range(len(pending)):
            taken.append(pending.popleft())
    return taken


def _finish(engine: _C.IoEngine, taken: list[_Pending]) -> int:
    # Nothing puts `taken` back, so a second wait could not finish copies that Ctrl-C has ended.
    copying = any(pending.copy_back is not None for pending in taken)
    with deferred_interrupt() if copying else contextlib.nullcontext():
        try:
            engine.drain()
        finally:
            # Also after Ctrl-C, which Python raises when the drain returns.
            for request, copy_back, filled in taken:
                if filled is not None:
                    torch.autograd.graph.increment_version(filled)
                if copy_back is not None:
                    with contextlib.suppress(OSError):  # Raised below, with the others.
                        _C.wait_for([request])
                        memory.copy(*copy_back)
            _C.wait_for([pending.request for pending in taken])
    return len(taken)


def _finish_abandoned(engine: _C.IoEngine, pending: collections.deque[_Pending]) -> None:
    """When a handle is collected or the interpreter exits."""
    if not engine.inherited:
        with failing_the_process():
            _finish(engine, _take_all(pending))


def aio_read(
    buffer: torch.Tensor,
    filename: PathArgument,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """`aio_handle.read` on a handle with one thread."""
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.read(buffer, filename, validate)


def aio_write(
    buffer: torch.Tensor,
    filename: PathArgument,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """`aio_handle.write` on a handle with one thread."""
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.write(buffer, filename, validate)


def deepspeed_memcpy(dest: torch.Tensor, src: torch.Tensor) -> int:
    """Copy the elements of `src`, in row-major order, to a tensor with as many. Returns 0."""
    _check_buffer("deepspeed_memcpy", "dest", dest, written=True)
    _check_buffer("deepspeed_memcpy", "src", src, written=False)
    if (src.numel(), src.dtype) != (dest.numel(), dest.dtype):
        expected = f"{dest.numel()} elements of {dest.dtype}"
        refuse("deepspeed_memcpy", "src", expected, f"{src.numel()} of {src.dtype}")
    memory.copy(dest, src.detach().reshape(dest.shape))
    return 0
