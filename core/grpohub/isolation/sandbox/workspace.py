"""A jail that lasts for an episode, with a shell and files."""

import contextlib
import errno
import functools
import math
import os
import selectors
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from grpohub.errors import RunError, ToolError, UsageError
from grpohub.isolation.call_context import current_call
from grpohub.isolation.open_files import max_connections
from grpohub.isolation.plugin_thread import PluginThread
from grpohub.isolation.sandbox import shell
from grpohub.isolation.sandbox.bubblewrap import (
    MIN_MEMORY,
    Bubblewrap,
    last_words,
    read_only_file,
    resource_limits,
    stop,
)
from grpohub.isolation.sandbox.files import Python, find_packages, system_python
from grpohub.isolation.sandbox.messages import receive, send
from grpohub.isolation.sandbox.results import MAX_OUTPUT, SandboxResult, result_of
from grpohub.isolation.sandbox.workspace_files import (
    OWN_FOLDER,
    VARIABLES,
    layout_options,
    own_files,
    pack,
)
from grpohub.isolation.time_limit import TimeLimit

MIN_DISK = 2**20
MAX_PROCESSES = 64
MAX_OPEN_FILES = 256
MAX_COMMAND_CHARS = 2**20
BAD_COMMAND = 2
"""The exit code that bash gives a syntax error."""


class FileError(ToolError, OSError, ValueError):
    """A file of a workspace cannot be read or written.

    The policy's commands decide that. So a tool shows this error to the model, and elsewhere it
    counts as a `ValueError` about the reply, and never as an outage.
    """


class MissingFileError(FileError, FileNotFoundError):
    """A workspace has no such file."""


class Workspace:
    """A jail with a shell, which starts in a copy of `folder` and has no network.

    Files, the working folder, variables and background processes last between commands. Each
    process may use `memory` bytes of address space, and all files together `disk` bytes. `packages`
    are as for `Sandbox`.

    The jail ends with `close` or the `with` block, and at the latest with the episode that made it.
    Any thread may call the methods. They block, so a coroutine uses `asyncio.to_thread`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        memory: int = 2**29,
        disk: int = 2**28,
        packages: Sequence[str] = (),
    ) -> None:
        if not MIN_MEMORY <= memory < 2**63 or not MIN_DISK <= disk < 2**62:
            raise UsageError(
                "Workspace takes memory in bytes, at least 2**26, and disk in bytes, at least "
                f"2**20; it got memory={memory!r} and disk={disk!r}."
            )
        self._disk = int(disk)
        self._state = shell.first_state(VARIABLES)
        self._lock = threading.RLock()
        call = current_call.get()
        with call.pause_time_limit():
            archive = None if folder is None else pack(Path(folder), self._disk)
            bubblewrap = Bubblewrap()
            limits = resource_limits(memory, MAX_PROCESSES, MAX_OPEN_FILES, self._disk)
            self._process, self._control = _start(bubblewrap, packages, self._disk, limits)
            self._end = weakref.finalize(self, _end, self._process, self._control, self._lock)
            call.at_episode_end(self._end)
            try:
                bubblewrap.wait_until_started(self._process, self._control)
                if archive is not None:
                    self._file_request(b"unpack", archive, what=f"{folder} cannot be copied")
            except BaseException as error:
                self.close()
                if isinstance(error, FileError):
                    raise UsageError(f"{error}. Give the workspace a larger `disk`.") from None
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process of the jail, and drop its files."""
        self._end()
        # Another thread may have begun to close it.
        self._process.wait()

    def run(self, command: str, timeout: float = 30.0) -> SandboxResult:
        """Run `command` in bash. Whatever it does is a result, and never an exception.

        After `timeout` seconds it is killed, with the processes that it started. Waiting for a core
        on a busy machine does not count.
        """
        if not 0 < timeout < math.inf:
            raise UsageError(f"Workspace.run takes a timeout in seconds, above 0, not {timeout!r}.")
        if "\0" in command or len(command) > MAX_COMMAND_CHARS:
            problem = f"bash: a command has at most {MAX_COMMAND_CHARS:,} characters, and no NUL\n"
            return SandboxResult("", problem, BAD_COMMAND, timed_out=False)
        with self._exchange():
            script = shell.script(command, self._state)
            numbers = (b"%d" % shell.STATE_FD, b"%d" % MAX_OUTPUT)
            send(self._control, b"run", shell.PROGRAM.encode(), script, *numbers)
            if not self._replies_within(timeout):
                send(self._control, b"kill")
            _, exit_code, was_killed, stdout, stderr, printed = receive(self._control)
            self._state = shell.last_state(printed) or self._state
        return result_of(stdout, stderr, int(exit_code), timed_out=was_killed == b"1")

    def read(self, path: str | os.PathLike[str]) -> bytes:
        """A file's bytes. A relative path starts at the copy of `folder`, whatever `cd` has done.

        Raises an `OSError` that is also a `ToolError`, such as `FileNotFoundError`.
        """
        what = f"{os.fspath(path)!r:.200} cannot be read"
        return self._file_request(b"read", _encoded(path, what), b"%d" % self._disk, what=what)

    def write(self, path: str | os.PathLike[str], data: bytes | str) -> None:
        """Write a file, and make its folders. Paths and errors are as for `read`."""
        content = (
            data.encode(errors="replace") if isinstance(data, str) else bytes(memoryview(data))
        )
        what = f"{os.fspath(path)!r:.200} cannot be written"
        if len(content) > self._disk:
            raise FileError(f"{what}: The disk has only {self._disk:,} bytes")
        self._file_request(b"write", _encoded(path, what), content, what=what)

    def _file_request(self, *request: bytes, what: str) -> bytes:
        with self._exchange():
            send(self._control, *request)
            status, *reply = receive(self._control)
        if status == b"ok":
            return reply[0]
        number, reason = reply
        kind = MissingFileError if int(number) == errno.ENOENT else FileError
        raise kind(f"{what}: {reason.decode()}")

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """One request and its reply. If that is cut short, the workspace is closed."""
        # A command has its own time limit, so that a slow one cannot make its caller overrun.
        with current_call.get().pause_time_limit(), self._lock:
            try:
                yield
            except (EOFError, OSError) as error:
                if not self._end.alive:
                    raise UsageError("the workspace is closed, or its episode is over.") from None
                reason = f"{error!r}; {last_words(self._process, self._control)}"
                self.close()
                raise RunError(f"the workspace's jail has ended: {reason}") from None
            except BaseException:
                self.close()
                raise

    def _replies_within(self, timeout: float) -> bool:
        limit = TimeLimit(self._process.pid, timeout)
        # The limit counts the CPU time of background processes too, so it may run out too early.
        earliest = time.monotonic() + timeout
        with selectors.PollSelector() as selector:
            selector.register(self._control, selectors.EVENT_READ)
            while not selector.select(limit.seconds_to_next_check()):
                if limit.is_exceeded() and time.monotonic() >= earliest:
                    return False
        return True


def _encoded(path: str | os.PathLike[str], what: str) -> bytes:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in (encoded := os.fsencode(path)):
            return encoded
    raise FileError(f"{what}: No file can have that name")


def _start(
    bubblewrap: Bubblewrap, packages: Sequence[str], disk: int, limits: list[str]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """A jail and its control socket."""
    # Each workspace takes two file descriptors, and this raises the limit on them.
    max_connections()
    python = system_python()
    package_files = find_packages(python, packages)
    launch = functools.partial(_launch, bubblewrap, python, package_files, disk, limits)
    started, error = _parent_thread(os.getpid()).submit(launch).result()
    if error is not None:
        raise error
    return started


@functools.cache
def _parent_thread(pid: int) -> PluginThread:
    """A jail dies with the thread that started it, and this one lasts as long as the process."""
    return PluginThread()


def _launch(
    bubblewrap: Bubblewrap,
    python: Python,
    packages: Mapping[str, list[Path]],
    disk: int,
    limits: list[str],
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    control, jail_end = socket.socketpair()
    with jail_end, contextlib.ExitStack() as stack:
        files = {
            path: stack.enter_context(read_only_file(content))
            for path, content in own_files(python).items()
        }
        # Started as a script, it has no folder on its import path that commands can write to.
        program = f"{OWN_FOLDER}/grpohub/isolation/sandbox/workspace_process.py"
        process = bubblewrap.start(
            layout_options(python, packages, disk, files),
            [str(python.path), "-S", program, str(jail_end.fileno()), *limits],
            pass_fds=[*files.values(), jail_end.fileno()],
            stdout=subprocess.DEVNULL,
            environment={"PYTHONPATH": OWN_FOLDER, "PYTHONUTF8": "1"},
        )
    return process, control


def _end(process: subprocess.Popen[bytes], control: socket.socket, lock: "threading.RLock") -> None:
    stop(process, control)
    # A thread that waited for a reply is awake now, and has to be done with the socket first.
    with lock, process:
        control.close()
