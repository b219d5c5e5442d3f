"""Running untrusted Python in a bubblewrap jail."""

import math
import os
import selectors
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.isolation.call_context import current_call
from grpohub.isolation.sandbox.bubblewrap import (
    MIN_MEMORY,
    Bubblewrap,
    device_options,
    read_only_file,
    resource_limits,
    stop,
)
from grpohub.isolation.sandbox.files import find_packages, mount_options, system_python
from grpohub.isolation.sandbox.results import MAX_OUTPUT, SandboxResult, result_of
from grpohub.isolation.time_limit import TimeLimit

MAX_DISK = 2**26
"""The size of /tmp, and of /dev/shm, in bytes."""
MAX_PROCESSES = 16
MAX_OPEN_FILES = 64
WRITABLE_FOLDERS = ("/tmp", "/dev/shm")

_INIT = Path(__file__).with_name("init_process.py").read_text(encoding="utf-8")


class Sandbox:
    """Runs Python code in a fresh jail that has no network and none of the user's files.

    A run may take `timeout` seconds, and each of its processes `memory` bytes of address space.
    Its CPU time counts, and so does sleeping, but waiting for a core on a busy machine does not.
    Runs share nothing, so several threads may use one sandbox at once.

    The code can import the standard library, common libraries such as numpy where they are
    installed, and `packages`. The attribute `packages` names all that were found.
    """

    def __init__(
        self, timeout: float = 10.0, memory: int = 2**29, packages: Sequence[str] = ()
    ) -> None:
        if not 0 < timeout < math.inf or not MIN_MEMORY <= memory < 2**63:
            raise UsageError(
                "Sandbox takes a timeout in seconds, above 0, and memory in bytes, at least 2**26; "
                f"it got timeout={timeout!r} and memory={memory!r}."
            )
        self._timeout = timeout
        self._limits = resource_limits(memory, MAX_PROCESSES, MAX_OPEN_FILES, MAX_DISK)
        self._bubblewrap = Bubblewrap()
        python = system_python()
        package_files = find_packages(python, packages)
        self.packages = tuple(package_files)
        self._options = [*mount_options(package_files), *_jail_options()]
        self._init = [str(python.path), "-s", "-c", _INIT]

    def run(self, code: str, stdin: str = "") -> SandboxResult:
        """Run `code` as a script. Whatever it does is a result, and never an exception.

        Raises `RunError` if the jail cannot start, in which case the code has not run.
        """
        # The run has its own time limit, so that slow code cannot make its caller overrun.
        with current_call.get().pause_time_limit():
            control, jail_end = socket.socketpair()
            with control:
                with jail_end:
                    process = self._start(code, stdin, jail_end.fileno())
                with process:
                    try:
                        self._bubblewrap.wait_until_started(process, control)
                        stdout, stderr, timed_out = _read_output(process, self._timeout)
                    finally:
                        stop(process, control)
        return result_of(stdout, stderr, process.returncode, timed_out)

    def _start(self, code: str, stdin: str, control: int) -> subprocess.Popen[bytes]:
        with (
            read_only_file(code.encode(errors="replace")) as code_file,
            read_only_file(stdin.encode(errors="replace")) as stdin_file,
            read_only_file(stdin.encode(errors="replace")) as stdin_copy,
        ):
            options = [
                *self._options,
                *("--file", str(code_file), "/main.py"),
                # The usual /dev/stdin is a link into /proc. A script may empty this copy.
                *("--bind-data", str(stdin_copy), "/dev/stdin"),
                *("--remount-ro", "/"),
            ]
            return self._bubblewrap.start(
                options,
                [*self._init, str(control), *self._limits],
                pass_fds=(code_file, stdin_copy, control),
                stdin=stdin_file,
            )


def _jail_options() -> list[str]:
    options = device_options()
    for folder in WRITABLE_FOLDERS:
        options += ["--size", str(MAX_DISK), "--tmpfs", folder]
    # There is no /proc, through which a process could open another's memory and files.
    return [*options, "--chdir", "/tmp"]


def _read_output(process: subprocess.Popen[bytes], timeout: float) -> tuple[bytes, bytes, bool]:
    """stdout, stderr, and whether time ran out. bubblewrap holds the pipes open until it exits."""
    assert process.stdout and process.stderr
    limit = TimeLimit(process.pid, timeout)
    stdout = bytearray()
    stderr = bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map() and max(len(stdout), len(stderr)) <= MAX_OUTPUT:
            if limit.is_exceeded() and process.poll() is None:
                return bytes(stdout), bytes(stderr), True
            for key, _ in selector.select(limit.seconds_to_next_check()):
                if chunk := os.read(key.fd, 2**16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
    return bytes(stdout), bytes(stderr), False
