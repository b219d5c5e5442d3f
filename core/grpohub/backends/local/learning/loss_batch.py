"""Laying a micro-batch's tokens out as the whole episodes that a loss sees."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from grpohub.api.parts import LossBatch
from grpohub.backends.local.learning.batches import MicroBatch
from grpohub.backends.local.learning.logprob_runner import Scores
from grpohub.model.device import upload
from grpohub.types.tokens import Sample


class EpisodeLayout:
    """The [episodes, tokens] rows of the episodes that have a sequence in this micro-batch."""

    def __init__(self, batch: MicroBatch, samples: Sequence[Sample], device: torch.device) -> None:
        """`samples` has all episodes of the update."""
        self._device = device
        self.episodes = list(dict.fromkeys(sequence.episode for sequence in batch))
        self.samples = [samples[episode] for episode in self.episodes]
        self._shape = (len(self.samples), max(sample.sampled_tokens for sample in self.samples))
        row_starts = {episode: row * self._shape[1] for row, episode in enumerate(self.episodes)}
        places = [row_starts[s.episode] + s.offset + np.arange(len(s.trained)) for s in batch]
        self._places = upload(np.concatenate(places), device)
        self.computed = self._scatter(torch.ones(len(self._places), device=device), None)
        """1.0 on the tokens of this micro-batch. That is all, unless an episode is split."""

    def loss_batch(
        self, logprobs: Tensor, entropy: Tensor, split_scores: Mapping[int, Scores]
    ) -> LossBatch:
        """`split_scores` gives the values of tokens that another micro-batch computes."""
        samples = self.samples
        split_rows = [split_scores.get(episode, (None, None)) for episode in self.episodes]
        logprobs = self._scatter(logprobs, self._padded([scores[0] for scores in split_rows]))
        entropy = self._scatter(entropy, self._padded([scores[1] for scores in split_rows]))
        sampled = self._padded([sample.logprobs for sample in samples])
        mask = self._padded([np.ones(sample.sampled_tokens) for sample in samples])
        assert sampled is not None and mask is not None
        advantages = self.column([sample.advantage for sample in samples]) * mask
        token_advantages = self._padded([sample.token_advantages for sample in samples])
        start = self._padded([sample.start_logprobs for sample in samples])
        return LossBatch(
            logprobs=logprobs,
            old_logprobs=logprobs.detach() if start is None else start,
            sampler_logprobs=sampled,
            advantages=advantages if token_advantages is None else advantages + token_advantages,
            mask=mask,
            entropy=entropy,
            ref_logprobs=self._padded([sample.ref_logprobs for sample in samples]),
        )

    def column(self, values: Sequence[float]) -> Tensor:
        """One value for each episode, as [episodes, 1] on the device."""
        return upload(np.array(values, dtype=np.float32)[:, None], self._device)

    def _scatter(self, values: Tensor, background: Tensor | None) -> Tensor:
        rows = values.new_zeros(self._shape) if background is None else background
        return rows.flatten().index_copy(0, self._places, values).view(self._shape)

    def _padded(self, rows: Sequence[Sequence[float] | np.ndarray | None]) -> Tensor | None:
        """A row that is None becomes zeros. If all are None, so is the result."""
        if all(row is None for row in rows):
            return None
        padded = np.zeros(self._shape, dtype=np.float32)
        for target, row in zip(padded, rows, strict=True):
            if row is not None:
                target[: len(row)] = row
        return upload(padded, self._device)
