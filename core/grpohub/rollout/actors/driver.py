"""Ray's driver, which starts the actors and carries their messages. It ends when the run does.

It is a process of its own, because Ray takes over its driver's signal handlers, keeps one token
for its lifetime, and ends it at once if the cluster's head is lost. The run has to save then.
This process also outlives a run that is killed, so it can stop what the run has started.
"""

import asyncio
import contextlib
import logging
import os
import select
import shutil
import signal
import site
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray

from grpohub.rollout.actors.actor import EpisodeWorker
from grpohub.rollout.actors.frames import Frame, read_frames

STOPPING_SECONDS = 8.0
"""How long a worker has to close its environments and exit."""
DYING_SECONDS = 3.0
"""How long Ray's workers and their servers have to notice that a local Ray has ended."""
OBJECT_STORE_BYTES = 500_000_000
"""Only messages in flight are in the store, and Ray's default is 30% of the memory."""
_ACTOR_VARIABLES = {
    # Ray would kill the guards that end MCP servers, and so leave those running.
    "RAY_kill_child_processes_on_worker_exit": "false",
    # At Ray's low priority, episodes would pass their time limits on a busy machine.
    "RAY_worker_niceness": "0",
}
_TOKEN_REFUSAL = (
    "this machine's token is missing or wrong, or the cluster has none. "
    "Ray's ports run any code that they are sent, so grpohub uses only a cluster with token "
    "authentication. Start each node with RAY_AUTH_MODE=token, and give this machine the token of "
    "`ray get-auth-token`, in ~/.ray/auth_token or RAY_AUTH_TOKEN."
)


class _Driver:
    def __init__(self, connection: socket.socket, address: str, folder: str) -> None:
        self._connection = connection
        self._address = address
        self._folder = folder
        self._actor_variables = dict(_ACTOR_VARIABLES)
        self._is_serving = False
        self._ending = threading.Lock()

    def run(self, run_pid: int, workers: int) -> NoReturn:
        threading.Thread(target=self._end_with_run, args=(run_pid,), daemon=True).start()
        try:
            if (refusal := self._connect(workers)) is not None:
                self._connection.sendall(Frame("refused", content=refusal).to_bytes())
            else:
                self._is_serving = True
                # Slurm signals every process of a job. The run must stop first, to be requeued.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                asyncio.run(self._serve())
                if not self._folder:
                    ray.shutdown()
        except Exception:
            logging.exception("Ray's driver has failed.")
        finally:
            self._end()

    def _connect(self, workers: int) -> str | None:
        """Why there is no connection, or None."""
        options: dict[str, Any] = {}
        if self._folder:
            self._actor_variables["HOME"] = str(Path.home())
            _keep_ray_from_asking_clouds(self._folder)
            options = {
                "num_cpus": workers,
                "include_dashboard": False,
                "object_store_memory": OBJECT_STORE_BYTES,
                # Ray opens its own folder to all users, so that lies within a private one.
                "_temp_dir": f"{self._folder}/r",
            }
        try:
            ray.init(self._address, logging_level=logging.ERROR, **options)
        except ray.exceptions.AuthenticationError:
            return _TOKEN_REFUSAL
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    async def _serve(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._connection.dup())
        cpus = int(ray.cluster_resources().get("CPU", 0))
        writer.write(Frame("connected", content=cpus).to_bytes())
        actor_class = ray.remote(runtime_env={"env_vars": self._actor_variables})(EpisodeWorker)
        actors: dict[int, _Actor] = {}
        async with asyncio.TaskGroup() as tasks:
            async for kind, number, content in read_frames(reader):
                if kind == "start":
                    actors[number] = _Actor(actor_class, number, content, writer)
                    tasks.create_task(actors[number].run())
                elif kind == "messages":
                    actors[number].inbox.put_nowait(content)
                else:
                    actors.pop(number).should_stop.set()
            for actor in actors.values():
                actor.should_stop.set()

    def _end_with_run(self, run_pid: int) -> None:
        """The main thread may be in Ray's code, waiting for a cluster that does not answer."""
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLHUP)
        # A forked child of the run may keep the connection open after the run's death.
        while not hang_up.poll(200) and os.getppid() == run_pid:
            pass
        if self._is_serving:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            time.sleep(STOPPING_SECONDS + DYING_SECONDS)
        self._end()

    def _end(self) -> NoReturn:
        """Stop a local Ray and remove its folder. Its workers end with it, and so on downwards."""
        self._ending.acquire()
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == os.getpid():
                    process.kill()
        deadline = time.monotonic() + DYING_SECONDS
        while any(map(_is_running, descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
        raise AssertionError


class _Actor:
    """Carries one actor's messages, in order. Those that gather during a call share the next."""

    def __init__(
        self, actor_class: Any, number: int, cpus: int, to_run: asyncio.StreamWriter
    ) -> None:
        self.inbox = asyncio.Queue[bytes]()
        self.should_stop = asyncio.Event()
        self._number = number
        self._to_run = to_run
        self._has_started = False
        self._handle = actor_class.options(
            num_cpus=cpus,
            max_concurrency=3,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        ).remote(str(Path.cwd()))

    async def run(self) -> None:
        carrying = asyncio.create_task(self._carry())
        await self.should_stop.wait()
        carrying.cancel()
        if self._has_started:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(self._handle.stop.remote(), STOPPING_SECONDS)
        ray.kill(self._handle)

    async def _carry(self) -> None:
        try:
            self._tell("started", await self._handle.place.remote())
            self._has_started = True
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._carry_to_actor())
                while True:
                    self._tell("messages", await self._handle.receive.remote())
        except* Exception as errors:
            self._tell("lost", self._cause(errors.exceptions[0]))

    async def _carry_to_actor(self) -> None:
        while True:
            messages = [await self.inbox.get()]
            messages += [self.inbox.get_nowait() for _ in range(self.inbox.qsize())]
            await self._handle.send.remote(messages)

    def _cause(self, error: Exception) -> str:
        text = str(error).strip()
        if not self._has_started and "ModuleNotFoundError" in text:
            missing = text.rpartition("ModuleNotFoundError: ")[2].splitlines()[0]
            return f"{missing}; install grpohub and the run's plugins on every node"
        if not self._has_started:
            return text[-2000:]
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return "Ray killed it, because its node was out of memory"
        return "its node was lost" if "node has died" in text else "its process ended"

    def _tell(self, kind: Any, content: Any) -> None:
        if not self._to_run.is_closing():
            self._to_run.write(Frame(kind, self._number, content).to_bytes())


def _keep_ray_from_asking_clouds(folder: str) -> None:
    """Even without usage statistics, a head calls cloud metadata services unless it has this file.

    It looks for that in the home folder, so Ray's own processes get another one.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=folder)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    descriptor, run_pid, workers, address, folder = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    _Driver(connection, address, folder).run(int(run_pid), int(workers))
