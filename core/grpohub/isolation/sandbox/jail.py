"""Running untrusted Python in a bubblewrap jail."""

import contextlib
import math
import os
import platform
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpohub.errors import RunError, UsageError
from grpohub.isolation.call_context import current_call
from grpohub.isolation.sandbox.diagnosis import INSTALL, diagnose
from grpohub.isolation.sandbox.files import (
    PACKAGE_FOLDER,
    find_packages,
    mount_options,
    system_python,
)
from grpohub.isolation.sandbox.seccomp import ARCHITECTURES, seccomp_filter
from grpohub.isolation.time_limit import TimeLimit

MIN_MEMORY = 2**26
MAX_OUTPUT = 2**23
"""The limit on stdout, and on stderr, in bytes."""
MAX_DISK = 2**26
"""The size of /tmp, and of /dev/shm, in bytes."""
MAX_STACK = 2**26
"""Deep recursion through `functools.cache` overflows the usual 8 MiB."""
MAX_PROCESSES = 16
MAX_OPEN_FILES = 64
START_SECONDS = 60
STOP_SECONDS = 5
KILLED = 137
NOBODY = 65534

WRITABLE_FOLDERS = ("/tmp", "/dev/shm")
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
ENVIRONMENT = {
    "PATH": "/usr/bin:/usr/local/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONPATH": PACKAGE_FOLDER,
    # Python otherwise refuses to read or print an integer of over 4,300 digits.
    "PYTHONINTMAXSTRDIGITS": "0",
    # Each arena and each thread of a BLAS reserves address space, which the memory limit counts.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
}

_INIT = Path(__file__).with_name("init_process.py").read_text(encoding="utf-8")


@dataclass(frozen=True)
class SandboxResult:
    """What the code wrote, and how it ended."""

    stdout: str
    stderr: str
    exit_code: int
    """128 plus the signal's number if it was killed: 137 at the limit on time or output."""
    timed_out: bool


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
        if isinstance(packages, str):
            raise UsageError(f"Sandbox takes a list of packages, such as [{packages!r}].")
        self._timeout = timeout
        self._limits = [
            f"RLIMIT_AS={int(memory)}",
            f"RLIMIT_STACK={MAX_STACK}",
            f"RLIMIT_NPROC={MAX_PROCESSES}",
            f"RLIMIT_NOFILE={MAX_OPEN_FILES}",
            f"RLIMIT_FSIZE={MAX_DISK}",
            "RLIMIT_CORE=0",
            "RLIMIT_MSGQUEUE=0",
        ]
        bubblewrap = _bubblewrap()
        python = system_python()
        package_files = find_packages(python, packages)
        self.packages = tuple(package_files)
        self._bwrap = bubblewrap[-1]
        self._jail = [*bubblewrap, *mount_options(package_files), *_jail_options()]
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
                        return self._watch(process, control)
                    finally:
                        _stop(process, control)

    def _start(self, code: str, stdin: str, control: int) -> subprocess.Popen[bytes]:
        with (
            _read_only_file(code.encode(errors="replace")) as code_file,
            _read_only_file(stdin.encode(errors="replace")) as stdin_file,
            _read_only_file(stdin.encode(errors="replace")) as stdin_copy,
            _read_only_file(seccomp_filter(platform.machine())) as filter_file,
        ):
            command = [
                *self._jail,
                *("--file", str(code_file), "/main.py"),
                # The usual /dev/stdin is a link into /proc. A script may empty this copy.
                *("--bind-data", str(stdin_copy), "/dev/stdin"),
                *("--seccomp", str(filter_file)),
                *("--remount-ro", "/"),
                *self._init,
                str(control),
                *self._limits,
            ]
            try:
                return subprocess.Popen(
                    command,
                    stdin=stdin_file,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=(code_file, stdin_copy, filter_file, control),
                    env=ENVIRONMENT,
                    # Ctrl-C must not reach the jail, where it would look like the code's failure.
                    start_new_session=True,
                )
            except OSError as error:
                raise self._not_started(str(error)) from error

    def _watch(self, process: subprocess.Popen[bytes], control: socket.socket) -> SandboxResult:
        """Collect the output until the jail ends or passes a limit. Time starts with the code."""
        control.settimeout(START_SECONDS)
        try:
            started = control.recv(64)
        except TimeoutError:
            raise self._not_started(f"no answer within {START_SECONDS} s") from None
        stdout, stderr, timed_out = _read_output(
            process, self._timeout if started else STOP_SECONDS
        )
        _stop(process, control)
        if not started:
            raise self._not_started(_as_text(stderr).strip() or f"exit code {process.returncode}")
        flooded = max(len(stdout), len(stderr)) > MAX_OUTPUT
        note = f"\nKilled: the output passed the limit of {MAX_OUTPUT:,} bytes.\n"
        return SandboxResult(
            stdout=_as_text(stdout),
            stderr=_as_text(stderr) + (note if flooded else ""),
            exit_code=KILLED if timed_out or flooded else process.returncode,
            timed_out=timed_out,
        )

    def _not_started(self, message: str) -> RunError:
        summary = f"the sandbox could not start, and no code was run: {message[-500:]}"
        causes = diagnose(self._bwrap, message) or ["See the requirements in docs/code.md."]
        return RunError("\n".join([summary, *causes]))


def _bubblewrap() -> list[str]:
    """The command that starts bubblewrap as an unprivileged user."""
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        raise UsageError(
            f"the sandbox needs bubblewrap on Linux for x86-64 or ARM64, and this is "
            f"{sys.platform} on {platform.machine()}. Use a Linux machine or virtual machine."
        )
    if (bwrap := shutil.which("bwrap")) is None:
        raise UsageError(f"the sandbox needs the program bwrap, which is not on PATH. {INSTALL}")
    if os.geteuid() != 0:
        return [bwrap]
    # The kernel does not hold root to the limit on processes.
    if (setpriv := shutil.which("setpriv")) is None:
        raise UsageError(
            "as root, the sandbox needs the program setpriv, which is not on PATH. Install it with "
            "`apt install util-linux`, or run as an ordinary user."
        )
    return [setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", bwrap]


def _jail_options() -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--disable-userns", "--hostname", "sandbox"]
    options += ["--as-pid-1", "--die-with-parent", "--new-session"]
    for device in DEVICES:
        options += ["--dev-bind", device, device]
    for folder in WRITABLE_FOLDERS:
        options += ["--size", str(MAX_DISK), "--tmpfs", folder]
    # There is no /proc, through which a process could open another's memory and files.
    return [*options, "--chdir", "/tmp"]


@contextlib.contextmanager
def _read_only_file(content: bytes) -> Iterator[int]:
    """The descriptor of a file that has no name, so that not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        with Path(f"/proc/self/fd/{file.fileno()}").open("rb") as reader:
            yield reader.fileno()


def _read_output(
    process: subprocess.Popen[bytes], timeout: float
) -> tuple[bytearray, bytearray, bool]:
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
                return stdout, stderr, True
            for key, _ in selector.select(limit.seconds_to_next_check()):
                if chunk := os.read(key.fd, 2**16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
    return stdout, stderr, False


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    """End the jail. bubblewrap exits only after its last process has."""
    # Unlike closing, this also works while a fork of this process holds the socket.
    control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _as_text(output: bytearray) -> str:
    return output[:MAX_OUTPUT].decode(errors="replace")
