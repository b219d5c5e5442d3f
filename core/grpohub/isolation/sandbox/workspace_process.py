"""Process 1 of a workspace. It runs the host's commands, and reads and writes files for it.

Paths are resolved here, so no link leads out of the jail. The kernel kills every process of the
jail when this one exits, which it does when the host closes the control socket.

The system's Python runs this file, so it uses only the standard library and its two neighbours.
"""

import contextlib
import ctypes
import errno
import io
import os
import selectors
import signal
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from grpohub.isolation.sandbox.init_process import exit_code, set_limits, watch_children
from grpohub.isolation.sandbox.messages import receive, send

PR_SET_DUMPABLE = 4
CANNOT_EXECUTE = 126
MAX_PATH_PARTS = 256
"""Making a file's folders is recursive."""


class Output:
    """A stream that a command writes to.

    It is still read after the command has ended, or a server that logs would block or die.
    """

    def __init__(self, selector: selectors.BaseSelector, limit: int) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._selector = selector
        self._room = limit
        self._is_open = True
        self._chunks: list[bytes] | None = []
        selector.register(self._reader, selectors.EVENT_READ, self.read)

    @property
    def is_flooded(self) -> bool:
        return self._room < 0

    def read(self) -> None:
        """Read all that is there now."""
        with contextlib.suppress(BlockingIOError):
            while self._is_open:
                chunk = os.read(self._reader, 2**16)
                self._room -= len(chunk)
                if self._chunks is not None:
                    self._chunks.append(chunk)
                if not chunk or self.is_flooded:
                    self._is_open = False
                    self._selector.unregister(self._reader)
                    os.close(self._reader)

    def take(self) -> bytes:
        """What was written so far. Later output is thrown away."""
        self.read()
        data = b"".join(self._chunks or [])
        self._chunks = None
        return data


class Input:
    """A stream that a command reads. It is written bit by bit, as the command may never do so."""

    def __init__(self, selector: selectors.BaseSelector, data: bytes) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._selector = selector
        self._rest = memoryview(data)
        selector.register(self._writer, selectors.EVENT_WRITE, self._write)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                self._rest = self._rest[os.write(self._writer, self._rest) :]
            except BrokenPipeError:
                self._rest = self._rest[:0]
        if not self._rest:
            self._selector.unregister(self._writer)
            os.close(self._writer)


class Server:
    def __init__(self, control: socket.socket, limits: list[str]) -> None:
        self._control = control
        self._limits = limits
        self._folder = Path.cwd()
        self._root = os.open("/", os.O_RDONLY)
        self._signals, _ = watch_children()
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ, self._reap)
        self._shell = 0
        self._exit_code: int | None = None

    def serve(self) -> None:
        while True:
            if not self._wait():
                continue
            name, *arguments = receive(self._control)
            # The command that the host wants killed has just ended by itself.
            if name == b"kill":
                continue
            # The root belongs to the commands' user, who could otherwise lock it for good.
            os.fchmod(self._root, 0o755)
            if name == b"run":
                send(self._control, b"ok", *self._run(*arguments))
                continue
            try:
                reply = [b"ok", FILE_REQUESTS[name](self._folder, *arguments)]
            except OSError as error:
                reply = [b"error", b"%d" % (error.errno or 0), str(error.strerror).encode()]
            send(self._control, *reply)

    def _wait(self) -> bool:
        """Handle the next events, and tell whether the host has sent a message."""
        handlers = [key.data for key, _ in self._selector.select()]
        for handler in filter(None, handlers):
            handler()
        return None in handlers

    def _reap(self) -> None:
        os.read(self._signals, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._shell and self._exit_code is None:
                    self._exit_code = exit_code(ended[1])

    def _run(self, program: bytes, script: bytes, state_fd: bytes, limit: bytes) -> list[bytes]:
        """The exit code, whether the host had the command killed, and its three outputs."""
        outputs = [Output(self._selector, int(limit)) for _ in range(3)]
        streams = [Input(self._selector, script).reader, *(output.writer for output in outputs)]
        self._exit_code = None
        self._shell = os.fork()
        if not self._shell:
            self._become_shell(program, dict(zip([0, 1, 2, int(state_fd)], streams, strict=True)))
        for stream in streams:
            os.close(stream)
        was_killed = False
        while self._exit_code is None:
            if self._wait():
                was_killed = receive(self._control) == [b"kill"]
            if was_killed or any(output.is_flooded for output in outputs):
                kill_command(self._shell)
        return [b"%d" % self._exit_code, b"%d" % was_killed, *(each.take() for each in outputs)]

    def _become_shell(self, program: bytes, streams: dict[int, int]) -> None:
        try:
            os.setsid()
            for number, stream in streams.items():
                os.dup2(stream, number)
                os.set_inheritable(number, True)
            # Python ignores these, and its children would inherit that.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            os.chdir("/")
            with contextlib.suppress(OSError):
                os.chdir(self._folder)
            set_limits(self._limits)
            os.execve("/bin/bash", [b"bash", b"--norc", b"-c", program], {})
        finally:
            os._exit(CANNOT_EXECUTE)


def kill_command(shell: int) -> None:
    """Kill a shell and what it started, but not what earlier commands left running."""
    killed: set[int] = set()
    while found := _with_descendants({shell, *killed}) - killed:
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                # A whole group dies at once, so that its members cannot fork in between.
                if (group := os.getpgid(pid)) > 1:
                    os.killpg(group, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _with_descendants(pids: set[int]) -> set[int]:
    """An orphan is found by its session, and a process in a new session by its parent."""
    origins = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _, parent, _, session, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            origins[int(path.name)] = {int(parent), int(session)}
    while more := {pid for pid in origins if origins[pid] & pids} - pids:
        pids = pids | more
    return pids


def read(folder: Path, path: bytes, limit: bytes) -> bytes:
    with open(_open_file(folder / os.fsdecode(path), os.O_RDONLY), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > int(limit):
            raise OSError(errno.EFBIG, f"The file has over {int(limit):,} bytes")
        return file.read(size)


def write(folder: Path, path: bytes, data: bytes) -> bytes:
    target = folder / os.fsdecode(path)
    if len(target.parts) > MAX_PATH_PARTS:
        raise OSError(errno.ENAMETOOLONG, f"The path has over {MAX_PATH_PARTS} parts")
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(_open_file(target, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.truncate()
        file.write(data)
    return b""


def _open_file(path: Path, flags: int) -> int:
    # Opening a FIFO would otherwise wait for its other end.
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    found = os.fstat(descriptor)
    # A link into /proc would lead to this process's own memory.
    if not stat.S_ISREG(found.st_mode) or found.st_dev == Path("/proc").stat().st_dev:
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file")
    return descriptor


def unpack(folder: Path, archive: bytes) -> bytes:
    import tarfile

    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        # The host made the archive, and its links must stay as they are.
        files.extraction_filter = lambda member, _: member
        files.extractall(folder)
    return b""


FILE_REQUESTS: dict[bytes, Callable[..., bytes]] = {
    b"read": read,
    b"write": write,
    b"unpack": unpack,
}


def start(control: socket.socket, limits: list[str]) -> None:
    control.set_inheritable(False)
    # Commands have the same user, and could otherwise open this process's memory through /proc.
    if ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("process 1 could not protect its memory")
    os.umask(0o022)
    server = Server(control, limits)
    control.sendall(b"started")
    with contextlib.suppress(EOFError):
        server.serve()


if __name__ == "__main__":
    start(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
