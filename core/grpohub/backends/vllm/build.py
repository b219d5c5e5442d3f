"""Starting the sampler on vLLM, with a server sized for the run."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from grpohub.backends.distributed import Coordinator
from grpohub.backends.protocol import PlainLogprobs
from grpohub.backends.vllm.connection import Address
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.own_servers import own_servers
from grpohub.backends.vllm.process import LaunchConfig
from grpohub.backends.vllm.sampler import VllmSampler
from grpohub.backends.vllm.settings import find_program
from grpohub.config.schema import Settings, Vllm
from grpohub.model.trainable import TrainableModel

log = logging.getLogger(__name__)

MAX_SEQUENCES = 512
"""The most sequences that a new server reserves memory for."""
PROMPT_TOKENS = 8192
"""Without `rollout.max_context`, a server's context has this room for prompts and observations."""
IMAGE_TOKENS = 16_384
"""For a model that can see, also this room for pictures, which is that of Qwen3-VL's largest."""
REPLY_TOKENS = 24_576
"""And at most this room for an episode's replies, unless a single reply may be longer."""


def start_vllm_sampler(
    model: TrainableModel,
    env_settings: Sequence[Settings],
    trainer_logprobs: PlainLogprobs,
    coordinator: Coordinator | None = None,
) -> VllmSampler:
    """Connect to the servers of `sampling.url`, or else start servers that suit the run."""
    sampling = env_settings[0].sampling
    vllm = env_settings[0].vllm
    requirements = server_requirements(model, env_settings)
    servers: AbstractContextManager[Sequence[Address]]
    if sampling.urls:
        servers = nullcontext([Address(url) for url in sampling.urls])
    else:
        launch = _launch_config(model, vllm, requirements.dtype)
        servers = own_servers(launch, requirements, vllm, coordinator)
    sampler = VllmSampler(model, trainer_logprobs, requirements, servers, vllm)
    is_capped = all(settings.rollout.max_context for settings in env_settings)
    if not is_capped and sampler.max_context < (model.context_length or 0):
        advice = "" if sampling.urls else " For more, set rollout.max_context."
        log.info(
            "Episodes end at %d tokens, the server's --max-model-len.%s",
            sampler.max_context,
            advice,
        )
    return sampler


def _launch_config(model: TrainableModel, vllm: Vllm, dtype: str) -> LaunchConfig:
    weight_bytes = model.model.num_parameters() * getattr(torch, dtype).itemsize
    device = model.placement.device
    return LaunchConfig(find_program(vllm), vllm.args, vllm.devices, device, weight_bytes)


def server_requirements(
    model: TrainableModel, env_settings: Sequence[Settings]
) -> ServerRequirements:
    sampling = env_settings[0].sampling
    lag = sampling.lag if sampling.overlap else 0
    positions = model.context_length
    image_room = IMAGE_TOKENS if model.image_processor else 0
    lengths = [episode_tokens(settings, positions, image_room) for settings in env_settings]
    for_text = [episode_tokens(settings, positions, 0) or 0 for settings in env_settings]
    episodes = sum(_episodes_at_once(settings, lag) for settings in env_settings)
    return ServerRequirements(
        model=model.source.base,
        revision=model.source.revision,
        dtype=_server_dtype(model, env_settings[0].vllm),
        lora_rank=model.lora_rank,
        adapters=2 + lag,
        context=max(settings.rollout.max_context or 0 for settings in env_settings),
        max_model_len=None if None in lengths else max(filter(None, lengths)),
        min_model_len=max(for_text),
        max_num_seqs=min(episodes, MAX_SEQUENCES),
        image_options=model.image_processor.overrides if model.image_processor else None,
        reloads_in_flight=sampling.overlap and not model.lora_rank,
    )


def episode_tokens(settings: Settings, positions: int | None, image_room: int) -> int | None:
    """The context that an environment's episodes get, or None if only vLLM knows the model's."""
    if settings.rollout.max_context or positions is None:
        return settings.rollout.max_context
    max_tokens = settings.sampling.max_tokens
    replies = min(max_tokens * (settings.rollout.max_turns or 1), max(REPLY_TOKENS, max_tokens))
    return min(PROMPT_TOKENS + image_room + replies, positions)


def _episodes_at_once(settings: Settings, lag: int) -> int:
    training = settings.batch.prompts * settings.batch.group_size * (1 + lag)
    evaluation = settings.eval.tasks * settings.eval.draws
    return min(max(training, evaluation), settings.rollout.concurrency)


def _server_dtype(model: TrainableModel, vllm: Vllm) -> str:
    """The trainer's precision, except that vLLM's LoRA kernels for GPUs take only 16 bits."""
    on_gpu = bool(vllm.devices) or model.placement.device.type == "cuda"
    if not (on_gpu and model.lora_rank and model.placement.precision == "float32"):
        return model.placement.precision
    is_old = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
    return "float16" if is_old else "bfloat16"
