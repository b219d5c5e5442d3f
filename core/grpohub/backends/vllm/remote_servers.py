"""The run's servers on torchrun's other machines. The first rank of each starts and stops one."""

import logging
import os
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpohub.backends.distributed import Coordinator, OnRanks
from grpohub.backends.ranks import current_rank
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.process import LaunchConfig, ServerProcess
from grpohub.backends.vllm.settings import check_machine, find_program
from grpohub.config.schema import Vllm
from grpohub.errors import RunError, UsageError

log = logging.getLogger(__name__)

ANSWER_SECONDS = 30


@dataclass(repr=False)
class RemoteServer:
    """Stands for another rank's `ServerProcess`, which that rank closes when the run ends."""

    coordinator: Coordinator
    processes: OnRanks[ServerProcess | None]
    rank: int
    machine: str
    url: str
    key: str
    _lost: str | None = None

    def exit_report(self) -> str | None:
        report = self._ask(ServerProcess.exit_report) or self._lost
        return report and f"The server at {self.url} is on {self.machine}. {report}"

    def end_of_log(self) -> str:
        return self._ask(ServerProcess.end_of_log) or self._lost or ""

    def restart_smaller(self) -> bool:
        return bool(self._ask(ServerProcess.restart_smaller))

    def _ask(self, method: Callable[[ServerProcess], Any]) -> Any:
        """Each request that fails asks, so a rank that has not answered is not waited for again."""
        if self._lost:
            return None
        (answer,) = self.coordinator.submit(self.rank, 1, _answer, method, self.processes)
        try:
            return answer.result(ANSWER_SECONDS)
        except TimeoutError:
            self._lost = f"Rank {self.rank}, which started it, does not answer."
        except RunError as error:
            self._lost = f"Its state is unknown: {error}"
        return None


def start_remote_servers(
    coordinator: Coordinator, launch: LaunchConfig, requirements: ServerRequirements, settings: Vllm
) -> list[RemoteServer]:
    """Start a server on each other machine, without waiting until it is up."""
    assert settings.folder is not None
    with tempfile.NamedTemporaryFile(dir=settings.folder.expanduser().absolute()) as probe:
        processes = coordinator.build(_start, launch, requirements, settings, Path(probe.name))
    servers = [
        RemoteServer(coordinator, processes, rank, *found)
        for rank, found in enumerate(coordinator.gather(_describe, processes))
        if found is not None
    ]
    for server in servers:
        log.info("Starting vLLM at %s, on %s.", server.url, server.machine)
    return servers


def _start(
    launch: LaunchConfig, requirements: ServerRequirements, settings: Vllm, probe: Path
) -> ServerProcess | None:
    rank = current_rank()
    if rank is None or rank.number == 0 or rank.on_machine > 0:
        return None
    if not probe.exists():
        raise UsageError(
            f"{socket.gethostname()} does not see what rank 0 writes in {probe.parent}, so its "
            "vLLM server could get no weights. Set vllm.folder to a folder on a file system that "
            "all machines have under the same path."
        )
    check_machine(settings, launch.device.type)
    launch = replace(launch, program=find_program(settings), host=_own_address())
    return ServerProcess(launch, requirements)


def _own_address() -> str:
    """This machine's address on the network that it shares with rank 0."""
    master = os.environ["MASTER_ADDR"]
    candidates = socket.getaddrinfo(master, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    # IPv4 sorts first. Connecting a datagram socket chooses the route, and sends nothing.
    for family, kind, _, _, address in sorted(candidates, key=lambda candidate: candidate[0]):
        with suppress(OSError), socket.socket(family, kind) as route:
            route.connect(address)
            return route.getsockname()[0]
    raise UsageError(f"{socket.gethostname()} has no route to torchrun's master address {master}.")


def _describe(process: ServerProcess | None) -> tuple[str, str, str] | None:
    return None if process is None else (socket.gethostname(), process.url, process.key)


def _answer(method: Callable[[ServerProcess], Any], process: ServerProcess) -> list[Future[Any]]:
    answer = Future[Any]()
    answer.set_result(method(process))
    return [answer]
