"""The run's connection to Ray: a local instance of its own, or a running cluster."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.isolation.torchrun import without_torchrun
from grpohub.rollout.actors.frames import Frame, read_frames

OLDEST_RAY = (2, 61)
"""From this release on, a client with a token is refused by a cluster that has none."""
LOCAL = "local"
CONNECTING_SECONDS = 120
ENDING_SECONDS = 20
LONGEST_TEMP_FOLDER = 16
"""Ray's sockets lie deep in its folder, and a socket's path may have only about 100 bytes."""

_VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder, with its checkpoints, and install anew.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # These two keep what workers print as it is.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_LOCAL_VARIABLES = {
    # Despite its name, this also makes loopback the node's address on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers have a `runtime_env`, so they could not use processes that were started ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray would kill workers for the memory that the trainer takes.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
}


class Cluster:
    """Starts Ray's driver on construction. Only `close` may be called off the event loop."""

    def __init__(self, address: str | None, workers: int) -> None:
        _check_installed()
        address = address or LOCAL
        if "://" in address:
            raise UsageError(
                f"ray.address is {address!r}, but it must be the head's HOST:PORT, or auto. The "
                "run's machine has to be a node of the cluster: ray start --address HOST:PORT"
            )
        self.name = "a local Ray" if address == LOCAL else f"the Ray cluster at {address}"
        variables = without_torchrun(os.environ) | _VARIABLES
        self._folder = ""
        if address == LOCAL:
            self._folder = _private_folder()
            # Only the user can read a process's variables, and no file is left behind.
            variables |= _LOCAL_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._connection, theirs = socket.socketpair()
        with theirs:
            arguments = [theirs.fileno(), os.getpid(), workers, address, self._folder]
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.driver", *map(str, arguments)],
                env=variables,
                stdin=subprocess.DEVNULL,
                # What workers print must not end up in a command's JSON.
                stdout=2,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is the run's to handle.
                start_new_session=True,
            )

    async def connect(self) -> int:
        """Wait until Ray is there, and return the number of its CPUs."""
        reader, self._writer = await asyncio.open_connection(sock=self._connection.dup())
        self._frames = read_frames(reader)
        try:
            async with asyncio.timeout(CONNECTING_SECONDS):
                ended = Frame("refused", content="Ray's driver has ended; see its output.")
                kind, _, content = await anext(self._frames, ended)
        except TimeoutError:
            kind, content = "refused", f"it has not answered for {CONNECTING_SECONDS} s."
        if kind != "connected":
            self._writer.close()
            raise UsageError(f"rollout.workers cannot use {self.name}: {content}")
        return int(content)

    async def listen(self, on_frame: Callable[[Frame], None]) -> None:
        """Returns when the connection is lost."""
        with contextlib.closing(self._writer):
            async for frame in self._frames:
                on_frame(frame)

    def send(self, frame: Frame) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame.to_bytes())

    def close(self) -> None:
        """The driver takes this as it takes the run's death: it stops all that it has started."""
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        try:
            self._driver.wait(ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._driver.pid, signal.SIGKILL)
            self._driver.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _check_installed() -> None:
    try:
        version = tuple(map(int, re.findall(r"\d+", metadata.version("ray"))[:2]))
    except metadata.PackageNotFoundError:
        version = ()
    if version < OLDEST_RAY:
        oldest = ".".join(map(str, OLDEST_RAY))
        raise UsageError(
            f"rollout.workers needs grpohub's extra `ray`: pip install 'ray>={oldest}'"
        )
    if sys.platform == "win32":
        raise UsageError("rollout.workers needs Linux or macOS; on Windows, use WSL.")


def _private_folder() -> str:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > LONGEST_TEMP_FOLDER or not Path(parent).is_dir():
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="gh-ray-", dir=parent)
