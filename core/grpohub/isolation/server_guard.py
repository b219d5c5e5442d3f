"""Runs a server that talks over its standard streams, and ends it with all that it has started.

The server ends when its input is closed or the trainer dies, even if it takes no notice of either.
The guard writes its own process id to stderr, and at the end the last of the server's stderr.

This file is run as a script in a session of its own, and uses only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

SECONDS_AFTER_CLOSING = 1.0
SECONDS_AFTER_SIGTERM = 0.5
"""The MCP SDK kills the guard 2 s after its own SIGTERM, and the guard must be done by then."""
TAIL_BYTES = 4096
_TICK_MILLISECONDS = 50
_PR_SET_CHILD_SUBREAPER = 36


class _Guard:
    def __init__(self, trainer: int, command: list[str]) -> None:
        self._trainer = trainer
        self._is_input_closed = False
        self._should_stop = False
        self._tail = b""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._stderr, writer = os.pipe()
        self._server = subprocess.Popen(command, stderr=writer)
        self._events = select.poll()
        self._events.register(self._stderr, select.POLLIN)
        # The input is the server's to read, so only its closing is watched.
        self._events.register(0, select.POLLHUP)

    def run(self) -> None:
        # A forked child of the trainer may keep the input open after the trainer's death.
        while self._server.poll() is None and not (self._should_stop or self._is_input_closed):
            self._tick()
            self._should_stop |= os.getppid() != self._trainer
        code = self._server.returncode
        if not self._should_stop:
            self._wait_for_server(SECONDS_AFTER_CLOSING)
        os.killpg(os.getpid(), signal.SIGTERM)
        self._wait_for_server(SECONDS_AFTER_SIGTERM)
        _kill_children()
        self._tick(0)
        if code is not None:
            ending = f"exit code {code}" if code >= 0 else f"ended by signal {-code}"
            self._tail += f"\n({ending})".encode()
        os.write(2, self._tail)

    def _on_signal(self, *_: object) -> None:
        self._should_stop = True

    def _wait_for_server(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._server.poll() is None and time.monotonic() < deadline:
            self._tick(_TICK_MILLISECONDS // 10)

    def _tick(self, milliseconds: int = _TICK_MILLISECONDS) -> None:
        for descriptor, _ in self._events.poll(milliseconds):
            if descriptor == self._stderr:
                self._tail = (self._tail + os.read(descriptor, 1 << 20))[-TAIL_BYTES:]
            else:
                self._events.unregister(descriptor)
                self._is_input_closed = True


def _kill_children() -> None:
    """Each child that dies leaves its own to this process, also those in other sessions."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while sys.platform == "linux":
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for child in _children():
                os.kill(child, signal.SIGKILL)
            time.sleep(0.005)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib is slow to import)
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            parent = file.read().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(name))
    return children


def _main(trainer: int, command: list[str]) -> None:
    os.write(2, b"%d\n" % os.getpid())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        _Guard(trainer, command).run()
    except OSError as error:
        os.write(2, str(error).encode(errors="replace"))
    finally:
        # On other systems than Linux, the process group is all that can be found.
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2:])
