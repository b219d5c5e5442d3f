"""Starting and stopping a vLLM server that belongs to the run, and answers only to the run."""

import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yarl

from grpohub.backends.ranks import ON_LOOPBACK, current_rank
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.gpus import gpus_per_replica, parallel_flags
from grpohub.backends.vllm.server_log import first_error, last_lines
from grpohub.isolation.torchrun import without_torchrun

log = logging.getLogger(__name__)

SHARE_OF_GPU = 0.3
"""The least --gpu-memory-utilization of a server that shares its GPU with the trainer."""
SHARE_BESIDE_WEIGHTS = 0.1
"""The least share of that GPU that the server gets for its KV cache and activations."""
MAX_SHARE_OF_GPU = 0.9
_MIDDLEWARE_FOLDER = Path(__file__).with_name("middleware")
_MIDDLEWARE = "grpohub_auth.RequireKey"
_MEMORY_ADVICE = (
    "Lower rollout.max_context, give the server GPUs of its own with vllm.devices, or change "
    "--gpu-memory-utilization in vllm.args."
)
_DATA_PARALLEL_LORA_ERROR = "Data-parallel LoRA requires"
_DATA_PARALLEL_LORA_ADVICE = (
    "Remove --data-parallel-size from vllm.args, or start a server for each replica and list them "
    "in sampling.url."
)
_SEQUENCES_THAT_FIT = re.compile(r"exceeds available Mamba cache blocks \((\d+)\)")
_TOKENS_THAT_FIT = re.compile(r"estimated maximum model length is (\d+)")
_TORCHRUN_TUNING = ("OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
"""torchrun sets these for its ranks. With the first, vLLM would have a single thread."""
_DEFAULT_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", **ON_LOOPBACK}


def share_of_gpu(weight_bytes: float, gpu_bytes: float) -> float:
    """The --gpu-memory-utilization of a server that shares its GPU with the trainer."""
    needed = round(weight_bytes / gpu_bytes + SHARE_BESIDE_WEIGHTS, 2)
    return min(max(SHARE_OF_GPU, needed), MAX_SHARE_OF_GPU)


@dataclass(frozen=True)
class LaunchConfig:
    """How to start a server: its program, extra arguments and GPUs."""

    program: str
    arguments: Sequence[str]
    """The user's arguments. They come last, so they override the others."""
    gpus: Sequence[int]
    """The server's GPUs, numbered as the trainer sees them. Without any, it shares `device`."""
    device: torch.device
    weight_bytes: int
    """The size of the model on the server."""
    host: str = "127.0.0.1"
    """The address that it listens on."""

    @property
    def shares_a_gpu(self) -> bool:
        """Whether the trainer is on one of the server's GPUs."""
        if self.device.type != "cuda":
            return False
        return not self.gpus or (self.device.index or 0) in self.gpus

    def command(self, requirements: ServerRequirements, port: int) -> list[str]:
        run_flags = ["--host", self.host, "--port", str(port), "--middleware", _MIDDLEWARE]
        run_flags += parallel_flags(self.gpus, self.arguments)
        if self.shares_a_gpu:
            gpu_bytes = torch.cuda.get_device_properties(self.device).total_memory
            weight_bytes = self.weight_bytes / gpus_per_replica(self.gpus, self.arguments)
            share = share_of_gpu(weight_bytes, gpu_bytes)
            run_flags += ["--gpu-memory-utilization", str(share)]
        return [self.program, *requirements.arguments, *run_flags, *self.arguments]

    def variables(self, requirements: ServerRequirements) -> dict[str, str]:
        inherited = dict(os.environ)
        if current_rank() is not None:
            inherited = without_torchrun(inherited)
            for name in _TORCHRUN_TUNING:
                inherited.pop(name, None)
        variables = _DEFAULT_VARIABLES | inherited
        gpus = self.gpus
        if not gpus and self.device.type == "cuda":
            gpus = [self.device.index or 0]
        if gpus:
            count = torch.cuda.device_count()
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            visible = named.split(",") if named else list(map(str, range(count)))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[gpu] for gpu in gpus)
        # vLLM runs tools of its virtual environment, such as ninja, which may not be activated.
        folders = [str(Path(self.program).parent), os.environ.get("PATH", os.defpath)]
        variables["PATH"] = os.pathsep.join(folders)
        folders = [str(_MIDDLEWARE_FOLDER), os.environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return variables | requirements.variables


class ServerProcess:
    """A running `vllm serve`, under a guard process that ends it when the trainer ends."""

    def __init__(self, launch: LaunchConfig, requirements: ServerRequirements) -> None:
        family = socket.AF_INET6 if ":" in launch.host else socket.AF_INET
        with socket.create_server((launch.host, 0), family=family) as free:
            self._port = free.getsockname()[1]
        self.url = str(yarl.URL.build(scheme="http", host=launch.host, port=self._port))
        self.key = secrets.token_hex(32)
        """Other users can read a command line, so the server gets this in its environment."""
        self._launch = launch
        if launch.gpus and launch.shares_a_gpu:
            log.warning("vllm.devices names a GPU of the trainer, so the server has to share it.")
        self._start(requirements)

    def _start(self, requirements: ServerRequirements) -> None:
        self._requirements = requirements
        command = self._launch.command(requirements, self._port)
        variables = self._launch.variables(requirements) | {"VLLM_API_KEY": self.key}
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
        """Why the server has exited, from its log, or None while it runs."""
        if self._guard.poll() is None:
            return None
        if (error := first_error(self._log_text())) is None:
            return f"It has exited. The end of {self.log}:\n{self.end_of_log()}"
        report = f"It has exited. The first error in {self.log}:\n{error}"
        if "memory" in error.lower():
            report += f"\n{_MEMORY_ADVICE}"
        if _DATA_PARALLEL_LORA_ERROR in error:
            report += f"\n{_DATA_PARALLEL_LORA_ADVICE}"
        return report

    def end_of_log(self) -> str:
        return last_lines(self._log_text())

    def restart_smaller(self) -> bool:
        """Start the server again if it has exited because a size that may shrink did not fit.

        A hybrid model needs a cache block for each sequence, and only the server can count those.
        """
        report = self.exit_report() or ""
        asked = self._requirements
        sequences = _number_in(report, _SEQUENCES_THAT_FIT)
        tokens = _number_in(report, _TOKENS_THAT_FIT)
        if 0 < sequences < asked.max_num_seqs:
            room = f"{sequences} sequences at once"
            smaller = replace(asked, max_num_seqs=sequences)
        elif 0 < asked.min_model_len <= tokens < (asked.max_model_len or 0):
            room = f"episodes of {tokens} tokens"
            smaller = replace(asked, max_model_len=tokens)
        else:
            return False
        log.info("vLLM has room for %s, so it starts again with that.", room)
        self.close()
        self.log.unlink()
        self._start(smaller)
        return True

    def close(self) -> None:
        """Stop the server. Its log is kept only if it had crashed."""
        crashed = self._guard.poll() is not None
        self._guard.terminate()
        self._guard.communicate()
        if not crashed:
            self.log.unlink(missing_ok=True)

    def _log_text(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")


def _number_in(report: str, pattern: re.Pattern[str]) -> int:
    found = pattern.search(report)
    return int(found[1]) if found else 0
