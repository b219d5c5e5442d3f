"""The servers that a run starts for itself: one here, and one on each other machine of torchrun."""

import http.client
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import yarl

from grpohub.backends.distributed import Coordinator
from grpohub.backends.vllm.connection import Address
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.process import LaunchConfig, ServerProcess
from grpohub.backends.vllm.remote_servers import RemoteServer, start_remote_servers
from grpohub.config.schema import Vllm
from grpohub.errors import UsageError
from grpohub.secrets.redaction import remember_secrets

POLL_SECONDS = 0.5
ANSWER_SECONDS = 5

OwnServer = ServerProcess | RemoteServer


@contextmanager
def own_servers(
    launch: LaunchConfig,
    requirements: ServerRequirements,
    settings: Vllm,
    coordinator: Coordinator | None,
) -> Iterator[list[Address]]:
    """Start the servers together, wait until they are healthy, and stop them at the end."""
    with closing(ServerProcess(launch, requirements)) as local:
        servers: list[OwnServer] = [local]
        # Weights can reach another machine only through `vllm.folder`.
        if coordinator is not None and settings.folder is not None:
            servers += start_remote_servers(coordinator, launch, requirements, settings)
        remember_secrets("api_key", [server.key for server in servers])
        _wait_until_healthy(servers, settings.timeout)
        for server in servers:
            if _health(server.url, key=None) == 200:
                raise UsageError(
                    f"vLLM at {server.url} answers without its key, so anybody could make it run "
                    "code. It has ignored --middleware; check vllm.command and vllm.args."
                )
        yield [Address(server.url, server.key, server.exit_report) for server in servers]


def _wait_until_healthy(servers: Sequence[OwnServer], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while servers := [server for server in servers if _health(server.url, server.key) != 200]:
        for server in servers:
            if (report := server.exit_report()) and not server.restart_smaller():
                raise UsageError(f"vLLM did not start. {report}")
        if time.monotonic() > deadline:
            raise UsageError(
                f"vLLM did not start. It was not up within vllm.timeout = {timeout:g} s, or cannot "
                f"be reached at {servers[0].url}. The end of its log:\n{servers[0].end_of_log()}"
            )
        time.sleep(POLL_SECONDS)


def _health(url: str, key: str | None) -> int | None:
    """The status of the server's /health, or None if it does not answer."""
    where = yarl.URL(url)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with closing(http.client.HTTPConnection(str(where.host), where.port, ANSWER_SECONDS)) as call:
        try:
            call.request("GET", "/health", headers=headers)
            return call.getresponse().status
        except (OSError, http.client.HTTPException):
            return None
