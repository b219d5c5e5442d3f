"""One update's gradient, accumulated over micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from grpohub.algorithm.diagnostics import Staleness, k3
from grpohub.algorithm.objective import Objective
from grpohub.api.parts import LossBatch
from grpohub.backends.local.learning.batches import MicroBatch
from grpohub.backends.local.learning.logprob_runner import Scores
from grpohub.backends.local.learning.loss_batch import EpisodeLayout
from grpohub.backends.local.learning.shards import Shards
from grpohub.backends.protocol import Groups
from grpohub.types.tokens import Sample


class LogprobSource(Protocol):
    """Where log-probs with a gradient come from. `LogprobRunner` documents the methods."""

    shards: Shards

    def micro_batches(self, groups: Groups) -> list[MicroBatch]: ...

    def passes(self, batches: list[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor, Tensor]]: ...

    def scores(self, groups: Groups) -> list[Scores]: ...


class GradientAccumulator:
    """Computes the loss, averaged over the whole update however it is cut, and its gradient."""

    def __init__(self, runner: LogprobSource, objective: Objective, average: str = "token") -> None:
        self.runner = runner
        self._objective = objective
        self._average = average

    def backward(self, groups: Groups, staleness: Staleness | None = None) -> dict[str, float]:
        """Add the gradient to the parameters' `grad`. The loss's metrics are means over tokens."""
        samples = [sample for group in groups for sample in group]
        tokens = sum(sample.sampled_tokens for sample in samples)
        divisors = _divisors(samples, self._average)
        micro_batches = self.runner.micro_batches(groups)
        split_scores = self._scores_of_split_episodes(samples, micro_batches)
        means: dict[str, Any] = defaultdict(float)
        for micro_batch, logprobs, entropy in self.runner.passes(micro_batches):
            layout = EpisodeLayout(micro_batch, samples, logprobs.device)
            batch = layout.loss_batch(logprobs, entropy, split_scores)
            losses, metrics = self._objective(batch)
            losses = losses / layout.column([divisors[episode] for episode in layout.episodes])
            # Ranks average their gradients, so each multiplies its own by their number.
            (_masked_sum(losses, batch.mask) * self.runner.shards.count).backward()
            means["loss"] += _masked_sum(losses.detach(), layout.computed)
            values = {f"loss/{name}": value for name, value in metrics.items()}
            for name, value in {"staleness/kl": _sampler_kl(batch), **values}.items():
                means[name] += _masked_sum(value, layout.computed).detach() / tokens
            if staleness is not None:
                computed = replace(self._objective.as_seen(batch), mask=layout.computed)
                staleness.add(computed, layout.column([sample.rank for sample in layout.samples]))
        self.runner.shards.average_gradients()
        totals: dict[str, float] = defaultdict(float)
        local_means = {name: float(mean) for name, mean in means.items()}
        for rank_means in self.runner.shards.gather(local_means):
            for name, mean in rank_means.items():
                totals[name] += mean
        return {**totals, "tokens/trained": tokens}

    def _scores_of_split_episodes(
        self, samples: Sequence[Sample], micro_batches: Sequence[MicroBatch]
    ) -> dict[int, Scores]:
        """Values without a gradient for the episodes whose branches lie in several micro-batches.

        A loss sees whole episodes, and each micro-batch takes the gradient of its own tokens.
        That sums to the exact gradient, even of a loss that mixes tokens, as GSPO does.
        """
        local_split = {
            episode
            for batch in micro_batches
            for episode, count in Counter(sequence.episode for sequence in batch).items()
            if count < len(samples[episode].branches)
        }
        split = sorted(set().union(*self.runner.shards.gather(local_split)))
        if not split:
            return {}
        if self._objective.is_per_token:
            # No token's loss depends on another's values, so stand-ins save the extra pass.
            return {episode: _sampler_scores(samples[episode]) for episode in split}
        scores = self.runner.scores([[samples[episode] for episode in split]])
        return dict(zip(split, scores, strict=True))


def _divisors(samples: Sequence[Sample], average: str) -> list[int]:
    """What each episode's summed loss is divided by, under the setting `algorithm.average`."""
    if average == "sequence":
        return [len(samples) * sample.sampled_tokens for sample in samples]
    if average == "constant":
        total = sum(sample.max_sampled_tokens for sample in samples)
    else:
        total = sum(sample.sampled_tokens for sample in samples)
    return [total] * len(samples)


def _sampler_scores(sample: Sample) -> Scores:
    logprobs = np.array(sample.logprobs, dtype=np.float32)
    return np.stack([logprobs, np.zeros_like(logprobs)])


def _sampler_kl(batch: LossBatch) -> Tensor:
    return k3(batch.logprobs.detach() - batch.sampler_logprobs)


def _masked_sum(value: Tensor | float, mask: Tensor) -> Tensor:
    """The sum over the mask's tokens. A single number counts once for each of them."""
    return torch.where(mask.bool(), value, 0.0).sum()
