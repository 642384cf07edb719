"""Lets a loop in Python run to its end after Ctrl-C, as a native kernel would."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    is_deferred = getattr(handler, "__module__", None) == __name__  # by an outer block
    is_main = threading.current_thread() is threading.main_thread()
    if is_deferred or not (is_main and callable(handler)):
        yield
        return
    waiting: list[tuple[int, FrameType | None]] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if waiting:
            handler(*waiting.pop())
        else:
            waiting.append((number, frame))

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(*waiting.pop())
