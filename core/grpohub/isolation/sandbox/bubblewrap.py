"""Starting and stopping a bubblewrap jail, with the isolation and limits that all jails have."""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grpohub.errors import RunError, UsageError
from grpohub.isolation.sandbox.diagnosis import INSTALL, diagnose
from grpohub.isolation.sandbox.files import PACKAGE_FOLDER
from grpohub.isolation.sandbox.seccomp import ARCHITECTURES, seccomp_filter

MIN_MEMORY = 2**26
MAX_STACK = 2**26
"""Deep recursion through `functools.cache` overflows the usual 8 MiB."""
START_SECONDS = 60
STOP_SECONDS = 5
NOBODY = 65534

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


class Bubblewrap:
    """The program bwrap, run as an unprivileged user."""

    def __init__(self) -> None:
        self._command = _find_command()

    def start(
        self,
        options: Sequence[str],
        program: Sequence[str],
        *,
        pass_fds: Sequence[int],
        stdin: int = subprocess.DEVNULL,
        stdout: int = subprocess.PIPE,
        environment: Mapping[str, str] = ENVIRONMENT,
    ) -> subprocess.Popen[bytes]:
        """Run `program` as process 1 of a jail, which dies with the thread that calls this."""
        isolation = ["--unshare-all", "--unshare-user", "--disable-userns", "--hostname", "sandbox"]
        isolation += ["--as-pid-1", "--die-with-parent", "--new-session"]
        with read_only_file(seccomp_filter(platform.machine())) as filter_file:
            try:
                return subprocess.Popen(
                    [*self._command, *isolation, "--seccomp", str(filter_file), *options, *program],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    pass_fds=(*pass_fds, filter_file),
                    env=environment,
                    # Ctrl-C must not reach the jail, where it would look like the code's failure.
                    start_new_session=True,
                )
            except OSError as error:
                raise self._not_started(str(error)) from error

    def wait_until_started(self, process: subprocess.Popen[bytes], control: socket.socket) -> None:
        """Wait for process 1 to say so on the control socket. Raises `RunError` if it does not."""
        control.settimeout(START_SECONDS)
        try:
            if control.recv(64):
                return
        except TimeoutError:
            raise self._not_started(f"no answer within {START_SECONDS} s") from None
        raise self._not_started(last_words(process, control))

    def _not_started(self, message: str) -> RunError:
        summary = f"the sandbox could not start, and no code was run: {message}"
        causes = diagnose(self._command[-1], message) or ["See the requirements in docs/code.md."]
        return RunError("\n".join([summary, *causes]))


def stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    """End the jail. bubblewrap exits only after its last process has."""
    # Unlike closing, this also works while a fork of this process holds the socket.
    control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def last_words(process: subprocess.Popen[bytes], control: socket.socket) -> str:
    """End a jail that has failed, and give the end of its error message."""
    stop(process, control)
    assert process.stderr
    message = process.stderr.read().decode(errors="replace").strip()
    return message[-500:] or f"exit code {process.returncode}"


def device_options() -> list[str]:
    return [option for device in DEVICES for option in ("--dev-bind", device, device)]


def resource_limits(memory: int, processes: int, open_files: int, file_size: int) -> list[str]:
    """The limits as `init_process.set_limits` takes them."""
    return [
        f"RLIMIT_AS={int(memory)}",
        f"RLIMIT_STACK={MAX_STACK}",
        f"RLIMIT_NPROC={processes}",
        f"RLIMIT_NOFILE={open_files}",
        f"RLIMIT_FSIZE={int(file_size)}",
        "RLIMIT_CORE=0",
        "RLIMIT_MSGQUEUE=0",
    ]


@contextlib.contextmanager
def read_only_file(content: bytes) -> Iterator[int]:
    """The descriptor of a file that has no name, so that not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        with Path(f"/proc/self/fd/{file.fileno()}").open("rb") as reader:
            yield reader.fileno()


def _find_command() -> list[str]:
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
