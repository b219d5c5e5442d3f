"""Going on without a terminal that is gone, as when ssh drops and every write to it fails.

The file descriptors are redirected, because wrapping `sys.stdout` would not cover native code or
the child processes that a plugin starts.
"""

import os
import select
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_OUTPUTS = (1, 2)
_POLL_SECONDS = 0.2
_CAN_POLL = sys.platform == "linux"
"""Windows has no `poll`, and that of macOS does not work on a terminal."""


def discard_lost_output() -> None:
    """Send standard output and error to the null device if their terminal or pipe has closed."""
    for descriptor in _closed(_OUTPUTS, seconds=0):
        _discard(descriptor)


@contextmanager
def watching_terminal() -> Iterator[None]:
    """Discard a terminal's output once it closes, for a run that gets no SIGHUP or ignores it."""
    terminals = list(filter(os.isatty, _OUTPUTS)) if _CAN_POLL else []
    has_ended = threading.Event()

    def watch() -> None:
        while terminals and not has_ended.is_set():
            for descriptor in _closed(terminals, _POLL_SECONDS):
                _discard(descriptor)
                terminals.remove(descriptor)

    threading.Thread(target=watch, name="grpohub-terminal", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _closed(descriptors: Iterable[int], seconds: float) -> list[int]:
    """The descriptors whose other end has closed, after waiting up to `seconds` for one."""
    if not _CAN_POLL:
        return []
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLHUP)
    # Errors, such as that of a pipe without a reader, are reported without being asked for.
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)
