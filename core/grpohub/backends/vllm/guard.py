"""A small process that runs a command until its standard input closes.

The system closes that input however the trainer ends, so no server outlives even a SIGKILL.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

GRACE_SECONDS = 15


def _guard(command: list[str]) -> int:
    should_stop = threading.Event()

    def set_after(wait: Callable[[], object]) -> None:
        wait()
        should_stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: should_stop.set())
    # A rank ignores those signals. Without the handlers above, the server would inherit that.
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    for wait in (lambda: os.read(0, 1), server.wait):
        threading.Thread(target=set_after, args=(wait,), daemon=True).start()
    should_stop.wait()
    # Signal the whole process group, because a crashed server may leave its workers behind.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, number)
            server.wait(GRACE_SECONDS)
    return server.wait()


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1:]))
