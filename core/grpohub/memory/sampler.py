"""The memory of sampling: the local sampler's cache and workspace, or a vLLM server."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from grpohub.backends.local.sampling import cache_budget
from grpohub.backends.local.settings import max_rows
from grpohub.backends.vllm.gpus import gpus_per_replica
from grpohub.backends.vllm.process import share_of_gpu
from grpohub.config.schema import Settings
from grpohub.memory.hardware import FLOAT32, GB, Hardware
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.tracing import Cached
from grpohub.memory.weights import WeightBytes
from grpohub.memory.workload import Workload

COPIES_OF_LOGITS = 4
PREFILL_VALUES_PER_FEATURE = 20
"""A prefill holds 4 tensors of the hidden size, and 4 of the MLP's, which is about 4 times that."""
SHARE_OF_OWN_GPU = 0.9
"""What vLLM takes of a GPU without --gpu-memory-utilization."""


@dataclass(frozen=True)
class ServerMemory:
    """A vLLM server on each of its GPUs."""

    need: float
    """The least that it starts with: its weights, its workspace and the cache of a full context."""
    room: float
    episodes: int
    """The whole episodes that one replica's KV cache has room for."""
    wanted_episodes: int
    """Those that one replica is given at once."""
    processes: int


@dataclass(frozen=True)
class SamplerMemory:
    """One rank's local sampler, or one replica of a vLLM server."""

    model: ModelShape
    cached: Cached
    hardware: Hardware
    settings: Settings
    workload: Workload

    @property
    def rows(self) -> int:
        """The most sequences that decode at once."""
        settings = self.settings
        tasks = math.ceil(settings.eval.tasks / self._samplers) if settings.eval.every else 0
        episodes = max(self._episodes, tasks * settings.eval.draws)
        limit = max_rows(settings.sampling, self.hardware.is_cpu)
        return min(limit, settings.rollout.concurrency, episodes)

    @property
    def sequence_bytes(self) -> int:
        """The cache of one whole episode, which is the least that the sampler works with."""
        return self._cache_of(self.workload.episode)

    @property
    def wanted_cache(self) -> float:
        """The size that the cache grows to if nothing limits it."""
        workload = self.workload
        is_multi_turn = workload.turns > 1
        # The history of an episode that waits for its next turn stays in the cache.
        sequences = max(self.rows, self._episodes if is_multi_turn else 0)
        if not self.model.has_tree:
            return self.rows * self.sequence_bytes
        prompts = math.ceil(sequences / self.settings.batch.group_size)
        if self.settings.eval.every:
            prompts = max(prompts, min(sequences, self.settings.eval.tasks))
        tokens = prompts * workload.prompt + sequences * workload.continuation
        # The cache doubles as it grows, but a CPU maps only the pages that are written.
        allocated = tokens if self.hardware.is_cpu else 2 * tokens
        keys_and_values = allocated * self.cached.per_token * self.hardware.compute_bytes
        # Each running sequence has a recurrent state, and so have the points to continue from.
        saved_states = 2 * sequences if is_multi_turn else prompts
        states = (self.rows + saved_states) * self.cached.per_sequence * FLOAT32
        return keys_and_values + states

    @property
    def cache_sizes_itself(self) -> bool:
        has_no_size = self.settings.sampling.cache_gb is None
        return self.hardware.is_cuda and self.model.has_tree and has_no_size

    def cache(self, free: float) -> float:
        """The cache that the run needs, if the device has this much free beside the weights."""
        sampling = self.settings.sampling
        if not self.model.has_tree:
            # The plain fallback uses the model's own cache, which has no budget.
            budget = math.inf
        elif sampling.cache_gb is not None:
            budget = sampling.cache_gb * GB
        elif not self.cache_sizes_itself:
            budget = cache_budget.DEFAULT_BYTES
        elif sampling.overlap:
            budget = cache_budget.SHARE_WITH_OVERLAP * free
        else:
            # It takes only what is free, and gives that back before the trainer runs.
            budget = 0
        return max(self.sequence_bytes, min(self.wanted_cache, budget))

    def copies(self, weights: WeightBytes, packs: bool) -> dict[str, float]:
        """The local sampler's own weights. It shares the frozen ones, unless those are sharded."""
        packed = weights.packed if packs else 0
        if not self.hardware.shards_model(self.settings):
            return {"sampler_copy": weights.inference_copy + weights.untied_head + packed}
        adapter = weights.inference_copy if self.settings.lora.rank else 0
        return {"sampler_model": self._weights, "sampler_copy": adapter + packed}

    def workspace(self) -> float:
        """The logits of one decode step, and the activations of one prefill."""
        model = self.model
        logits = COPIES_OF_LOGITS * self.rows * model.vocabulary * FLOAT32
        most_tokens = cache_budget.prefill_tokens(torch.device(self.hardware.device))
        tokens = min(most_tokens, self.rows * self.workload.prompt)
        features = PREFILL_VALUES_PER_FEATURE * model.hidden_size
        return logits + tokens * features * self.hardware.compute_bytes

    def vllm_on_cpu(self) -> float:
        return self._weights + self.workspace() + self.sequence_bytes + self.wanted_cache

    def vllm_on_gpus(self, runtime: float) -> ServerMemory:
        """The run's own server, on the GPUs of `vllm.devices` or else on rank 0's."""
        # This imports the HTTP client, which most runs do not need.
        from grpohub.backends.vllm.build import episode_tokens

        vllm = self.settings.vllm
        capacity = self.hardware.capacity
        gpus = gpus_per_replica(vllm.devices, vllm.args)
        fixed = self._weights / gpus + self.workspace() + runtime
        # A KV head is never split, so further GPUs repeat it.
        cache_parts = min(gpus, self.model.kv_heads)
        episode = self.sequence_bytes / cache_parts
        context = episode_tokens(self.settings, self.model.context_length, image_room=0)
        longest = max(episode, self._cache_of(context or 0) / cache_parts)
        share = SHARE_OF_OWN_GPU if vllm.devices else share_of_gpu(self._weights, capacity)
        room = (_given_share(vllm.args) or share) * capacity
        # There is one API server, an engine for each replica, and a worker for each GPU of several.
        processes = 1 + self._replicas + (len(vllm.devices) if gpus > 1 else 0)
        episodes = max(0, int((room - fixed) / max(1, episode)))
        return ServerMemory(fixed + longest, room, episodes, self.rows, processes)

    def _cache_of(self, tokens: int) -> int:
        keys_and_values = tokens * self.cached.per_token * self.hardware.compute_bytes
        return keys_and_values + self.cached.per_sequence * FLOAT32

    @property
    def _weights(self) -> int:
        return self.model.parameters * self.hardware.compute_bytes

    @property
    def _replicas(self) -> int:
        """The copies of the model in one machine's vLLM server."""
        vllm = self.settings.vllm
        return max(1, len(vllm.devices) // gpus_per_replica(vllm.devices, vllm.args))

    @property
    def _samplers(self) -> int:
        """The number of samplers that share the run's groups."""
        if self.settings.sampling.backend == "local":
            return self.hardware.rank_count
        # Weights reach the servers of other machines only through that folder.
        return self._replicas * (self.hardware.machines if self.settings.vllm.folder else 1)

    @property
    def _episodes(self) -> int:
        """The training episodes that this sampler runs at once, which with overlap span steps."""
        settings = self.settings
        sampling = settings.sampling
        batches = max(1, sampling.lag // settings.algorithm.updates) if sampling.overlap else 1
        groups = math.ceil(batches * settings.batch.prompts / self._samplers)
        return groups * settings.batch.group_size


def _given_share(arguments: Sequence[str]) -> float | None:
    """The last --gpu-memory-utilization among the user's flags for the server."""
    words = [word for flag in arguments for word in flag.split("=")]
    share = None
    for flag, value in itertools.pairwise(words):
        is_number = value.replace(".", "", 1).isdigit()
        if flag.replace("_", "-") == "--gpu-memory-utilization" and is_number:
            share = float(value)
    return share
