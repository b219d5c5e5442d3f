"""Process 1 of a sandbox. It runs /main.py in a child process, under the resource limits.

The kernel kills every process of the jail when this one exits. It exits when that child does, or
when the host closes the control socket, which also happens when the host is killed.

This file is run as text by the system's Python, so it uses only the standard library.
"""

import os
import resource
import select
import signal
import sys

KILLED = 128 + signal.SIGKILL


def exit_code(status: int) -> int:
    """The code that a shell reports for this status of `waitpid`."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def supervise(child: int, control: int, signals: int) -> None:
    while control not in select.select([control, signals], [], [])[0]:
        os.read(signals, 4096)
        # Orphans become children of this process, so the one that ended may be another.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                os._exit(exit_code(ended[1]))
    os._exit(KILLED)


def watch_children() -> tuple[int, int]:
    """The ends of a pipe that can be read whenever a child has ended."""
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Process 1 gets only those signals from the jail that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return signals, wakeup


def fork_supervised(control: int) -> None:
    """Return in the child only."""
    signals, wakeup = watch_children()
    if child := os.fork():
        supervise(child, control, signals)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.close(signals)
    os.close(wakeup)


def run_main() -> None:
    main = type(sys)("__main__")
    main.__file__ = "/main.py"
    sys.modules["__main__"] = main
    sys.argv = [main.__file__]
    try:
        with open(main.__file__, "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))
    except Exception as error:
        # The traceback starts in the code, as it does for a script.
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def set_limits(limits: list[str]) -> None:
    for limit in limits:
        name, value = limit.split("=")
        kind = getattr(resource, name)
        inherited = resource.getrlimit(kind)[1]
        lowest = int(value) if inherited == resource.RLIM_INFINITY else min(int(value), inherited)
        resource.setrlimit(kind, (lowest, lowest))


def start(control: int, limits: list[str]) -> None:
    # Without the working directory on the path, one process cannot plant a module for another.
    sys.path.remove("")
    fork_supervised(control)
    set_limits(limits)
    os.write(control, b"started")
    os.close(control)
    run_main()


if __name__ == "__main__":
    start(int(sys.argv[1]), sys.argv[2:])
