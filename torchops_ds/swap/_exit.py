"""For failures that come when no caller is left to catch them."""

import contextlib
from collections.abc import Iterator

from .. import _C


@contextlib.contextmanager
def failing_the_process() -> Iterator[None]:
    """For a finalizer. Python prints what that raises, but would still exit with status 0."""
    try:
        yield
    except OSError:
        _C.fail_at_exit()
        raise
