"""The servers that a run starts for itself."""

import http.client
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import yarl

from grpohub.backends.vllm.connection import Address
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.process import LaunchConfig, ServerProcess
from grpohub.errors import UsageError

POLL_SECONDS = 0.5
ANSWER_SECONDS = 5


@contextmanager
def own_servers(
    launch: LaunchConfig, requirements: ServerRequirements, timeout: float
) -> Iterator[list[Address]]:
    """Start the servers, wait until they are healthy, and stop them at the end."""
    process = ServerProcess(launch, requirements)
    try:
        deadline = time.monotonic() + timeout
        while _health(process.url, process.key) != 200:
            if (report := process.exit_report()) and not process.restart_smaller():
                raise UsageError(f"vLLM did not start. {report}")
            if time.monotonic() > deadline:
                raise UsageError(
                    f"vLLM did not start. It was not up within vllm.timeout = {timeout:g} s."
                )
            time.sleep(POLL_SECONDS)
        if _health(process.url, key=None) == 200:
            raise UsageError(
                f"vLLM at {process.url} answers without its key, so anybody could make it run "
                "code. It has ignored --middleware; check vllm.command and vllm.args."
            )
        yield [Address(process.url, process.key, process.exit_report)]
    finally:
        process.stop()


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
