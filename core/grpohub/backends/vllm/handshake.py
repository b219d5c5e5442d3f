"""The first contact with a server, which refuses one that does not suit the run."""

import asyncio
import logging
from typing import Any

import torch
import transformers

from grpohub.backends.vllm.checksums import WeightLayout
from grpohub.backends.vllm.completions import Completions
from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import MAX_DIFFERENCE_IN_16_BITS, MAX_DIFFERENCE_IN_FLOAT32
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.images import ImageRequests
from grpohub.backends.vllm.server import Server
from grpohub.backends.vllm.server_weights import ServerWeights
from grpohub.config.schema import Vllm
from grpohub.errors import UsageError
from grpohub.model.trainable import TrainableModel

log = logging.getLogger(__name__)

_ARCHITECTURE_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
)


def startup_error(requirements: ServerRequirements, cause: str) -> UsageError:
    """An error that gives the cause, and the command that starts a suitable server."""
    return UsageError(requirements.with_command(cause))


async def handshake(
    connection: Connection,
    requirements: ServerRequirements,
    model: TrainableModel,
    settings: Vllm,
) -> tuple[Server, int]:
    """Check a server against the trainer's model, and return it with its maximum context."""
    where = f"vLLM at {connection.name}"
    try:
        async with asyncio.timeout(settings.timeout):
            card = (await connection.get("/v1/models"))["data"][0]
            info = await _server_info(connection)
            if info:
                # A run that was killed during a reload has left the server paused.
                await connection.post("/resume")
        problems = (
            list(requirements.problems(info)) if info else ["it lacks VLLM_SERVER_DEV_MODE=1"]
        )
        if _has_other_architecture(card["root"], model.model.config):
            problems.insert(0, f"it serves {card['root']}, which is of another architecture")
    except ServerError as failure:
        raise startup_error(requirements, f"{where} cannot be used: {failure}") from failure
    except TimeoutError:
        raise startup_error(
            requirements, f"{where} did not answer within {settings.timeout:g} s"
        ) from None
    except (LookupError, TypeError, ValueError) as error:
        raise startup_error(
            requirements, f"{connection.name} does not answer as vLLM does"
        ) from error
    if problems:
        raise startup_error(requirements, f"{where} does not suit: {'; '.join(problems)}")
    config = info["vllm_config"]
    dtype = config["model_config"]["dtype"].removeprefix("torch.")
    precision = model.placement.precision
    if dtype != precision:
        log.warning("%s computes in %s, and the trainer in %s.", where, dtype, precision)
    layout = WeightLayout(
        getattr(torch, dtype),
        config["parallel_config"]["tensor_parallel_size"],
        is_quantized=config["model_config"]["quantization"] is not None,
    )
    in_float32 = dtype == precision == "float32"
    max_difference = MAX_DIFFERENCE_IN_FLOAT32 if in_float32 else MAX_DIFFERENCE_IN_16_BITS
    images = None
    if processor := model.image_processor:
        masks_wrongly = _is_on_cpu(config) and _has_bidirectional_images(model.model.config)
        images = ImageRequests(connection, requirements, processor, model.tokenizer, masks_wrongly)
    no_grammars = None
    if problem := requirements.grammar_problem(info):
        no_grammars = requirements.with_command(f"{where} cannot give structured output: {problem}")
    completions = Completions(connection, _supports_seeds(config), images)
    weights = ServerWeights(connection, completions, card["id"], layout, max_difference)
    return Server(connection, completions, weights, settings, no_grammars), card["max_model_len"]


def _supports_seeds(config: Any) -> bool:
    """Whether requests may have a seed. vLLM's CPU build crashes on one in a chunked prefill."""
    return not (_is_on_cpu(config) and config["scheduler_config"]["enable_chunked_prefill"])


def _is_on_cpu(config: Any) -> bool:
    return config["device_config"].get("device") == "cpu"


def _has_bidirectional_images(model_config: Any) -> bool:
    """vLLM gives these models such a mask on a GPU. Its CPU attention ignores it silently."""
    option = getattr(model_config.get_text_config(), "use_bidirectional_attention", None)
    return model_config.model_type == "gemma3" or option == "vision"


async def _server_info(connection: Connection) -> Any:
    try:
        return await connection.get("/server_info", config_format="json")
    except ServerError as failure:
        if failure.status != 404:
            raise
        return None


def _has_other_architecture(served: str, trained_config: Any) -> bool:
    """Whether the served model has another architecture, so that our weights would crash it.

    If its config is not on this machine, only the fingerprint check can tell.
    """
    try:
        served_config = transformers.AutoConfig.from_pretrained(
            served, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return False
    served_config = served_config.get_text_config()
    trained_config = trained_config.get_text_config()
    return any(
        getattr(served_config, key, None) != getattr(trained_config, key, None)
        for key in _ARCHITECTURE_FIELDS
    )
