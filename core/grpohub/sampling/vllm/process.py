"""Starting and stopping a vLLM server that belongs to the run and listens on loopback."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from grpohub.api.errors import UsageError
from grpohub.sampling.vllm.flags import ServerRequirements

log = logging.getLogger(__name__)

SHARE_OF_GPU = 0.3
"""The --gpu-memory-utilization of a server that shares its GPU with the trainer."""
LOG_LINES = 25
# vLLM would take itself for one of the trainer's ranks, with a rank's single thread.
_TORCHRUN_VARIABLES = (
    *("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("RANK", "WORLD_SIZE", "OMP_NUM_THREADS"),
)


@dataclass(frozen=True)
class LaunchConfig:
    """How to start a server: its program, extra arguments and GPUs."""

    program: str
    arguments: Sequence[str]
    """The user's arguments. They come last, so they override the others."""
    gpus: Sequence[int]
    """The server's GPUs, numbered as the trainer sees them. Without any, it shares `device`."""
    device: torch.device

    def command(self, requirements: ServerRequirements, port: int) -> list[str]:
        run_flags = ["--host", "127.0.0.1", "--port", str(port)]
        if self.gpus:
            run_flags += ["--tensor-parallel-size", str(len(self.gpus))]
        elif self.device.type == "cuda":
            run_flags += ["--gpu-memory-utilization", str(SHARE_OF_GPU)]
        return [self.program, *requirements.arguments, *run_flags, *self.arguments]

    def variables(self, requirements: ServerRequirements) -> dict[str, str]:
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not (under_torchrun and k.startswith(_TORCHRUN_VARIABLES))
        }
        variables = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"} | inherited
        gpus = self.gpus
        if not gpus and self.device.type == "cuda":
            gpus = [self.device.index or 0]
        if gpus:
            count = torch.cuda.device_count()
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            if max(gpus) >= count:
                raise UsageError(f"vllm.devices names GPU {max(gpus)}, but there are {count}.")
            visible = named.split(",") if named else list(map(str, range(count)))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[gpu] for gpu in gpus)
        return variables | requirements.variables


class ServerProcess:
    """A running `vllm serve`, under a guard process that ends it when the trainer ends."""

    def __init__(self, launch: LaunchConfig, requirements: ServerRequirements) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = launch.command(requirements, port)
        variables = launch.variables(requirements)
        self.url = f"http://127.0.0.1:{port}"
        with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as output:
            self.log = Path(output.name)
            # It gets a new session, so that Ctrl-C reaches only the trainer.
            self._guard = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("guard.py"), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=variables,
                start_new_session=True,
            )
        log.info("Starting vLLM at %s. Its log is %s.", self.url, self.log)

    def exit_report(self) -> str | None:
        """The end of the server's log if it has exited, or None while it runs."""
        if self._guard.poll() is None:
            return None
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_LINES:]
        return "\n".join([f"It has exited. The end of {self.log}:", *(x[:300] for x in lines)])

    def stop(self) -> None:
        """Stop the server. Its log is kept only if it had crashed."""
        crashed = self._guard.poll() is not None
        self._guard.terminate()
        self._guard.communicate()
        if not crashed:
            self.log.unlink(missing_ok=True)
