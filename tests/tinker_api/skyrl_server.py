"""Running SkyRL's server for the Tinker API on this machine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

VENV = Path(__file__).parents[2] / ".venv-skyrl"
UV_FOLDER = VENV.with_name(".venv") / "bin"
START_SECONDS = 600
# Fixed batch sizes keep JAX from compiling anew for each number of sequences.
CONFIG = {
    "max_lora_adapters": 64,
    "max_lora_rank": 4,
    "train_micro_batch_size": 1,
    "sample_max_num_sequences": 8,
}


class Server(NamedTuple):
    url: str
    model: str
    checkpoints: Path


@contextlib.contextmanager
def serving(model, folder):
    """A server for the model at this path. Its files and its log go to `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # The server starts its engine with the `uv run` command that it finds in its parent process.
    command = [
        *("uv", "run", "--no-project", "-m", "skyrl.tinker.api"),
        *("--base-model", str(model), "--backend", "jax", "--backend-config", json.dumps(CONFIG)),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--checkpoints-base", str(folder / "checkpoints")),
        *("--database-url", f"sqlite:///{folder / 'tinker.db'}"),
    ]
    environment = os.environ | {
        "PATH": os.pathsep.join([str(VENV / "bin"), str(UV_FOLDER), os.environ["PATH"]]),
        "VIRTUAL_ENV": str(VENV),
        "UV_OFFLINE": "1",
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
    }
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_up(url, process, log)
        yield Server(url, str(model), folder / "checkpoints")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_up(url, process, log):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/api/v1/healthz", None, 5):
            return
        time.sleep(1)
    raise RuntimeError(f"SkyRL's server did not start:\n{log.read_text()[-4000:]}")
