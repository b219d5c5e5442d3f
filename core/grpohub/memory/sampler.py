"""The memory of sampling: the local sampler's cache and workspace, or a vLLM server."""

import itertools
import math
from dataclasses import dataclass

import torch

from grpohub.backends.local.sampling import cache_budget
from grpohub.backends.local.settings import max_rows
from grpohub.backends.vllm.process import share_of_gpu
from grpohub.config.schema import Settings
from grpohub.memory.hardware import FLOAT32, GB, Hardware
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.tracing import Cached
from grpohub.memory.workload import Workload

COPIES_OF_LOGITS = 4
PREFILL_VALUES_PER_FEATURE = 20
"""A prefill holds 4 tensors of the hidden size, and 4 of the MLP's, which is about 4 times that."""


@dataclass(frozen=True)
class SamplerMemory:
    model: ModelShape
    cached: Cached
    hardware: Hardware
    settings: Settings
    workload: Workload

    @property
    def rows(self) -> int:
        """The most sequences that decode at once."""
        settings = self.settings
        evaluated = settings.eval.tasks * settings.eval.draws if settings.eval.every else 0
        episodes = max(self.workload.episodes * self._batches, evaluated)
        limit = max_rows(settings.sampling, self.hardware.is_cpu)
        return min(limit, settings.rollout.concurrency, episodes)

    @property
    def sequence_bytes(self) -> int:
        """The cache of one whole episode, which is the least that the sampler works with."""
        tokens = self.workload.episode * self.cached.per_token * self.hardware.compute_bytes
        return tokens + self.cached.per_sequence * FLOAT32

    @property
    def wanted_cache(self) -> float:
        """The size that the cache grows to if nothing limits it."""
        workload = self.workload
        is_multi_turn = workload.turns > 1
        # The history of an episode that waits for its next turn stays in the cache.
        sequences = max(self.rows, workload.episodes * self._batches if is_multi_turn else 0)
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

    def workspace(self) -> float:
        """The logits of one decode step, and the activations of one prefill."""
        model = self.model
        logits = COPIES_OF_LOGITS * self.rows * model.vocabulary * FLOAT32
        most_tokens = cache_budget.prefill_tokens(torch.device(self.hardware.device))
        tokens = min(most_tokens, self.rows * self.workload.prompt)
        features = PREFILL_VALUES_PER_FEATURE * model.hidden_size
        return logits + tokens * features * self.hardware.compute_bytes

    def vllm_need(self) -> float:
        """The least that a server starts with: the weights, its workspace and one sequence."""
        weights = self.model.parameters * self.hardware.compute_bytes
        return weights + self.workspace() + self.sequence_bytes

    @property
    def _batches(self) -> int:
        """The number of steps whose rollouts run at once."""
        sampling = self.settings.sampling
        return max(1, sampling.lag // self.settings.algorithm.updates) if sampling.overlap else 1


def vllm_share(settings: Settings, model: ModelShape, hardware: Hardware) -> float:
    """The share of the trainer's GPU that the run's own server takes."""
    words = [word for flag in settings.vllm.args for word in flag.split("=")]
    share = share_of_gpu(model.parameters * hardware.compute_bytes, hardware.capacity)
    for flag, value in itertools.pairwise(words):
        is_number = value.replace(".", "", 1).isdigit()
        if flag.replace("_", "-") == "--gpu-memory-utilization" and is_number:
            share = float(value)
    return share
