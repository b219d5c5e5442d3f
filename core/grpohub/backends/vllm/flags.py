"""What a run needs of a server: the command that starts one, and checking one that runs."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank accepts."""


@dataclass(frozen=True)
class ServerRequirements:
    """The model and the options that a server must have for this run."""

    model: str
    dtype: str
    lora_rank: int
    """The LoRA rank, or 0 without an adapter."""
    adapters: int
    """The most adapters that are in use at once."""
    context: int
    """The largest `rollout.max_context` of any environment, or 0 if none sets it."""
    max_model_len: int | None
    """For a new server. Its default is the model's whole context, whose KV cache may not fit."""
    max_num_seqs: int
    """For a new server, which reserves memory for this many sequences at once."""
    revision: str | None = None
    """The commit of a model on the hub."""
    min_model_len: int = 0
    """`max_model_len` without its room for pictures, which yields if the KV cache is too small."""
    image_options: Mapping[str, Any] | None = None
    """For a model that can see, the options of its image processor that the run changes.

    A running server is not checked for pictures until the first comes, since most runs have none.
    """
    reloads_in_flight: bool = False
    """Whether all weights are synced beside running replies, whose tokens must name theirs."""

    @property
    def variables(self) -> dict[str, str]:
        lora = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora_rank else {}
        return {"VLLM_SERVER_DEV_MODE": "1", **lora}

    @property
    def arguments(self) -> list[str]:
        arguments = ["serve", self.model, "--dtype", self.dtype]
        if self.revision:
            arguments += ["--revision", self.revision]
        arguments += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        if self.max_model_len is not None:
            arguments += ["--max-model-len", str(self.max_model_len)]
        arguments += ["--max-num-seqs", str(self.max_num_seqs)]
        arguments += ["--structured-outputs-config.backend", "guidance"]
        if self.lora_rank:
            rank = next((rank for rank in LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
            arguments += ["--max-loras", str(self.adapters)]
        if self.image_options is not None or self.reloads_in_flight:
            arguments.append("--enable-scale-out")
        if self.image_options:
            arguments += ["--mm-processor-kwargs", json.dumps(self.image_options)]
        return arguments

    @property
    def command(self) -> str:
        """The shell command that starts a suitable server."""
        variables = (f"{name}={value}" for name, value in self.variables.items())
        return shlex.join([*variables, "vllm", *self.arguments, "--host", "127.0.0.1"])

    def with_command(self, problem: str) -> str:
        """An error's text, followed by the command that starts a suitable server."""
        return f"{problem.rstrip('.')}. This run needs a server started as:\n  {self.command}"

    def grammar_problem(self, info: Mapping[str, Any]) -> str | None:
        """Why a server would not sample under the trainer's masks, which most runs do not need."""
        config = info["vllm_config"]["structured_outputs_config"]
        if config["backend"] != "guidance":
            return f"its backend for that is {config['backend']}, not guidance"
        if config["reasoning_parser"] and not config["enable_in_reasoning"]:
            return "its --reasoning-parser would start the grammar late"
        return None

    def problems(self, info: Mapping[str, Any]) -> Iterator[str]:
        """Each requirement that a server fails, given its response to /server_info."""
        model = info["vllm_config"]["model_config"]
        lora = info["vllm_config"]["lora_config"]
        if (mode := model["logprobs_mode"]) != "processed_logprobs":
            yield f"its --logprobs-mode is {mode}, which leaves the temperature out"
        if model["max_model_len"] < self.context:
            yield (
                f"its --max-model-len is {model['max_model_len']}, under rollout.max_context = "
                f"{self.context}"
            )
        if not self.lora_rank:
            return
        if lora is None:
            yield "it lacks --enable-lora"
        elif lora["max_lora_rank"] < self.lora_rank:
            yield f"its --max-lora-rank is {lora['max_lora_rank']}, under {self.lora_rank}"
        if not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            yield "it lacks VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
