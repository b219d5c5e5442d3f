"""The tests' vLLM, and looking at the servers that a run has started with it."""

import http.client
import os
from contextlib import closing, suppress
from pathlib import Path

import psutil

PROGRAM = os.environ.get("VLLM", str(Path(__file__).parents[1] / ".venv-vllm/bin/vllm"))
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "GLOO_SOCKET_IFNAME": "lo"}
# It is installed uncompiled, and each of its processes would compile thousands of modules again.
ON_A_CPU["PYTHONDONTWRITEBYTECODE"] = ""
# Even an eager server compiles a few small functions, for most of a minute.
ON_A_CPU["TORCHDYNAMO_DISABLE"] = "1"
ROUTES = ["GET /health", "GET /v1/models", "GET /server_info", "POST /resume", "GET /metrics"]


def under(parent):
    """The guard process of each server."""
    guards = []
    for process in parent.children(recursive=True):
        with suppress(psutil.Error):
            if any(part.endswith("vllm/guard.py") for part in process.cmdline()):
                guards.append(process)
    return guards


def flag(guard, name):
    command = guard.cmdline()
    return command[command.index(name) + 1]


def log_of(guard):
    return Path(f"/proc/{guard.pid}/fd/1").read_text()


def check_guarded(guard):
    """Assert that the server's routes need its key, which it does not show, and return that."""
    key = guard.environ()["VLLM_API_KEY"]
    for route in ROUTES:
        for given, status in ((key, 200), ("wrong", 401)):
            server = http.client.HTTPConnection(flag(guard, "--host"), int(flag(guard, "--port")))
            with closing(server):
                server.request(*route.split(), headers={"Authorization": f"Bearer {given}"})
                assert server.getresponse().status == status, route
    for process in (guard, *guard.children(recursive=True)):
        assert key not in " ".join(process.cmdline())
    assert key not in log_of(guard)
    return key
