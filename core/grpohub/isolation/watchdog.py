"""A watchdog process that reports which plugin was running when the trainer crashed or hung.

The trainer runs this file as a script, and tells it through a pipe when each call starts and ends.
"""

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
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

TICK_SECONDS = 0.5
GRACE_SECONDS = 5.0
"""How far past its limit a call may be before the trainer counts as frozen."""
SAVING_SECONDS = 10.0
"""How long a frozen trainer has between SIGTERM and SIGKILL."""

_pipe: IO[bytes] | None = None
_numbers = itertools.count()


@contextlib.contextmanager
def watching(advice: str, is_worker: bool = False, log: Path | None = None) -> Iterator[None]:
    """Run the watchdog for every `watch_call` inside. `advice` is appended to its messages.

    An episode worker has nothing to save, so it is killed at once. Its process group ends with it.
    The messages are also appended to the file `log`, if that exists.
    """
    global _pipe
    if _pipe is not None:  # A run on another thread has started one already.
        yield
        return
    command = [sys.executable, "-P", __file__, str(os.getpid()), advice, str(int(is_worker))]
    command.append(str(log or os.devnull))
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        _pipe = process.stdin
        try:
            yield
        finally:
            _pipe = None
            process.kill()


@contextlib.contextmanager
def watch_call(plugin: str, advice: str, seconds: float, is_paused: bool) -> Iterator[None]:
    """Watch one call to a plugin, whose own time limit should end it within `seconds`.

    A paused call may wait for as long as it likes, but may block the event loop only that long.
    """
    number = next(_numbers)
    _send(number, [plugin, advice, seconds, is_paused])
    try:
        yield
    finally:
        _send(number, None)


def send_heartbeats(loop: "asyncio.AbstractEventLoop") -> None:
    """Tell the watchdog, now and once a second from now on, that this event loop still runs."""
    _send(None, None)
    loop.call_later(1.0, send_heartbeats, loop)


def _send(number: int | None, call: list[Any] | None) -> None:
    """A number with a call starts it, and a number alone ends it. Two Nones are a heartbeat."""
    if (pipe := _pipe) is not None:
        with contextlib.suppress(OSError, ValueError):  # A run does not depend on its watchdog.
            pipe.write(json.dumps([number, call]).encode() + b"\n")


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
    plugin: str
    advice: str
    limit: float
    is_paused: bool
    seconds: float = 0.0
    """How long it has run, or if it is paused, how long ago the last heartbeat was."""


def _frozen(calls: list[_Call]) -> list[_Call]:
    """The calls that are long overdue. A paused one is suspected only if no other is running."""
    suspects = [call for call in calls if not call.is_paused] or calls
    return [call for call in suspects if call.seconds > call.limit + GRACE_SECONDS]


def _watch(parent: int, run_advice: str, is_worker: bool, log_name: str) -> None:
    import psutil

    log = None
    # It is opened now, because another run may take the folder's name later.
    with contextlib.suppress(OSError):
        log = os.open(log_name, os.O_WRONLY | os.O_APPEND)
    calls: dict[int, _Call] = {}
    # This is the time since a call started or ended. A trainer that still does so is only slow.
    idle_seconds = 0.0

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

    def report(template: str, suspects: list[_Call]) -> None:
        for plugin, advice in dict.fromkeys((call.plugin, call.advice) for call in suspects):
            level = "warning" if is_worker else "error"
            message = f"{level}: {template.format(plugin)} {advice} {run_advice}"
            if log is not None:
                now = datetime.now().astimezone().isoformat(" ", "seconds")
                with contextlib.suppress(OSError):
                    os.write(log, f"{now} {message}\n".encode(errors="replace"))
            print(message, file=sys.stderr, flush=True)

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
        listener.join(TICK_SECONDS)
        idle_seconds += TICK_SECONDS
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_STOPPED:
                for call in list(calls.values()):
                    call.seconds += TICK_SECONDS
            frozen = _frozen(list(calls.values()))
            if frozen and idle_seconds > GRACE_SECONDS:
                report("{} blocks the whole process, long past its time limit.", frozen)
                if not is_worker:
                    process.terminate()  # The run saves a checkpoint, if Python can still run.
                    time.sleep(SAVING_SECONDS)
                kill_with_children()
                return
    running = [call for call in calls.values() if not call.is_paused]
    report("the process died during a call to {}, which may have crashed it.", running)


if __name__ == "__main__":
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    watches_worker = sys.argv[3] == "1"
    try:
        _watch(int(sys.argv[1]), sys.argv[2], watches_worker, sys.argv[4])
    finally:
        if watches_worker:
            os.killpg(int(sys.argv[1]), signal.SIGKILL)
