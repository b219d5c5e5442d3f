"""A watchdog process that reports which plugin was running when the trainer crashed or hung."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

TICK = 0.5
GRACE = 5.0
LAST_GRACE = 10.0

_pipe: IO[bytes] | None = None
_numbers = itertools.count()


@contextlib.contextmanager
def watching(advice: str) -> Iterator[None]:
    """Run the watchdog for every `watch_call` inside. `advice` is appended to its messages."""
    global _pipe
    if _pipe is not None:  # another thread's run has one
        yield
        return
    command = [sys.executable, "-P", __file__, str(os.getpid()), advice]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        _pipe = process.stdin
        try:
            yield
        finally:
            _pipe = None
            process.kill()


@contextlib.contextmanager
def watch_call(culprit: str, cure: str, seconds: float, is_paused: bool = False) -> Iterator[None]:
    """Watch one call to a plugin, whose own time limit should end it within `seconds`.

    A paused call may wait for as long as it likes, but may block the event loop only that long.
    """
    _send(number := next(_numbers), [culprit, cure, seconds, is_paused])
    try:
        yield
    finally:
        _send(number, None)


def send_heartbeats(loop: "asyncio.AbstractEventLoop") -> None:
    """Tell the watchdog, now and once a second from now on, that this event loop still runs."""
    _send(None, None)
    loop.call_later(1.0, send_heartbeats, loop)


def _send(*message: Any) -> None:
    if (pipe := _pipe) is not None:
        with contextlib.suppress(OSError, ValueError):  # a run does not depend on its watchdog
            pipe.write(json.dumps(message).encode() + b"\n")


def _close_in_forked_child() -> None:
    """A child that kept the pipe open would hide the trainer's death from the watchdog."""
    global _pipe
    if _pipe is not None:
        _pipe.close()
        _pipe = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_forked_child)


# What follows runs in the watchdog process.


@dataclass
class _Call:
    culprit: str
    cure: str
    limit: float
    is_paused: bool
    seconds: float = 0.0
    """How long it has run, or if it is paused, how long ago the last heartbeat was."""


def _frozen(calls: list[_Call]) -> list[_Call]:
    """The calls that are long overdue. A paused one is suspected only if no other is running."""
    suspects = [call for call in calls if not call.is_paused] or calls
    return [call for call in suspects if call.seconds > call.limit + GRACE]


def _watch(parent: int, advice: str) -> None:
    import psutil

    calls: dict[int, _Call] = {}
    idle_seconds = 0.0  # a process that still starts and ends calls is only slow

    def listen() -> None:
        nonlocal idle_seconds
        for number, call in map(json.loads, sys.stdin):
            if number is None:
                for paused in (call for call in calls.values() if call.is_paused):
                    paused.seconds = 0.0
                continue
            idle_seconds = 0.0
            if call:
                calls[number] = _Call(*call)
            else:
                calls.pop(number, None)

    def report(what: str, suspects: list[_Call]) -> None:
        for culprit, cure in dict.fromkeys((call.culprit, call.cure) for call in suspects):
            print(f"error: {what.format(culprit)} {cure} {advice}", file=sys.stderr, flush=True)

    def kill_with_children() -> None:
        # Older children are not a plugin's, such as the `tee` that a shell has put in place.
        started = psutil.Process().create_time()
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.create_time() > started:
                    child.kill()
        process.kill()

    process = psutil.Process(parent)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # Time is counted in ticks, so that a suspended run or a sleeping laptop does not look hung.
    while listener.is_alive():
        listener.join(TICK)
        idle_seconds += TICK
        with contextlib.suppress(psutil.NoSuchProcess):
            for call in list(calls.values()) if process.status() != psutil.STATUS_STOPPED else ():
                call.seconds += TICK
            frozen = _frozen(list(calls.values()))
            if frozen and idle_seconds > GRACE:
                report("{} blocks the whole process, long past its time limit.", frozen)
                process.terminate()  # the run saves itself, if Python can still run
                time.sleep(LAST_GRACE)
                kill_with_children()
                return
    running = [call for call in calls.values() if not call.is_paused]
    report("the process died during a call to {}, which may have crashed it.", running)


if __name__ == "__main__":
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    _watch(int(sys.argv[1]), sys.argv[2])
