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
from typing import IO, Any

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
def watch_call(culprit: str, cure: str, seconds: float) -> Iterator[None]:
    """Watch one call to a plugin, whose own time limit should end it within `seconds`."""
    _send(number := next(_numbers), [culprit, cure, seconds])
    try:
        yield
    finally:
        _send(number, None)


def _send(*message: Any) -> None:
    if (pipe := _pipe) is not None:
        with contextlib.suppress(OSError, ValueError):  # a run does not depend on its watchdog
            pipe.write(json.dumps(message).encode() + b"\n")


def _watch(parent: int, advice: str) -> None:
    import psutil

    calls: dict[int, list[Any]] = {}
    idle_seconds = 0.0  # a process that still starts and ends calls is only slow

    def listen() -> None:
        nonlocal idle_seconds
        for number, call in map(json.loads, sys.stdin):
            idle_seconds = 0.0
            if call:
                calls[number] = call
            else:
                calls.pop(number, None)

    def report(what: str, suspects: list[list[Any]]) -> None:
        for culprit, cure in dict.fromkeys((culprit, cure) for culprit, cure, _ in suspects):
            print(f"error: {what.format(culprit)} {cure} {advice}", file=sys.stderr, flush=True)

    process = psutil.Process(parent)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # Time is counted in ticks, so that a suspended run or a sleeping laptop does not look hung.
    while listener.is_alive():
        listener.join(TICK)
        idle_seconds += TICK
        with contextlib.suppress(psutil.NoSuchProcess):
            for call in list(calls.values()) if process.status() != psutil.STATUS_STOPPED else ():
                call[2] -= TICK
            frozen = [call for call in list(calls.values()) if call[2] < -GRACE]
            if frozen and idle_seconds > GRACE:
                report("{} blocks the whole process, long past its time limit.", frozen)
                process.terminate()  # the run saves itself, if Python can still run
                time.sleep(LAST_GRACE)
                process.kill()
                return
    report("the process died during a call to {}, which may have crashed it.", list(calls.values()))


if __name__ == "__main__":
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    _watch(int(sys.argv[1]), sys.argv[2])
