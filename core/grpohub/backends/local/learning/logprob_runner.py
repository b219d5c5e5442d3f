"""Running a model over recorded episodes, one micro-batch at a time."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpohub.backends.local.learning.batches import (
    PACKING_SHARE_ON_CPU,
    PACKING_SHARE_ON_GPU,
    MicroBatch,
    plain_batches,
    sequences_of,
    shares,
    tree_batches,
    units_of,
)
from grpohub.backends.local.learning.logprobs import token_logprobs
from grpohub.backends.local.learning.shards import Shards
from grpohub.backends.protocol import Groups, Logprobs
from grpohub.model.network import Network
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample

log = logging.getLogger(__name__)

_FILLER = sequences_of(Sample([Branch(ModelInput([0, 0, 0]), [2], [0.0])], 0.0), episode=0)

Scores = NDArray[np.float32]
"""[2, sampled tokens]: an episode's log-probs and its entropies."""


class LogprobRunner:
    """Gives the log-probs of sampled tokens at the sampling temperature."""

    def __init__(
        self,
        network: Network,
        temperature: float,
        token_budget: int,
        prefix_tree: bool = True,
        shards: Shards | None = None,
    ) -> None:
        self._network = network
        self._temperature = temperature
        self._budget = token_budget
        self.shards = shards or Shards()
        self._tree = prefix_tree and not network.no_tree
        if prefix_tree and network.no_tree:
            log.info("Learning from plain batches, not a prefix tree: %s.", network.no_tree)

    def micro_batches(self, groups: Groups) -> list[MicroBatch]:
        """The micro-batches that this rank computes."""
        units = units_of(groups, self._budget, self._tree)
        if self.shards.count > 1:
            units = shares(units, self._budget, self.shards.count, self._tree)[self.shards.number]
        if not self._tree:
            return list(plain_batches(units, self._budget))
        on_cpu = self._network.placement.is_cpu
        packing_share = PACKING_SHARE_ON_CPU if on_cpu else PACKING_SHARE_ON_GPU
        return list(tree_batches(units, self._budget, packing_share))

    def passes(self, batches: list[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor, Tensor]]:
        """Each micro-batch with its log-probs and entropies, both [sampled tokens].

        With gradients on, run `backward` before taking the next.
        """
        max_passes = max(self.shards.gather(len(batches))) if self.shards.is_sharded else 0
        for batch in batches:
            yield batch, *self._pass(batch, self._tree)
        # Under FSDP, every pass needs every rank's part of the weights.
        for _ in range(max_passes - len(batches)):
            logprobs, _ = self._pass(_FILLER, tree=False)
            if torch.is_grad_enabled():
                (0 * logprobs.sum()).backward()

    def warm_up(self) -> None:
        """Run forward and backward once, so that no kernel compiles later. It leaves gradients."""
        logprobs, _ = self._pass(_FILLER, self._tree)
        logprobs.sum().backward()

    @torch.no_grad()
    def scores(self, groups: Groups) -> list[Scores]:
        """Each episode's log-probs and entropies, in the order of the groups."""
        pieces: list[tuple[int, int, Scores]] = []
        for batch, logprobs, entropy in self.passes(self.micro_batches(groups)):
            values = torch.stack([logprobs, entropy]).cpu().numpy()
            ends = np.cumsum([len(sequence.trained) for sequence in batch])
            for sequence, piece in zip(batch, np.split(values, ends[:-1], axis=1), strict=True):
                pieces.append((sequence.episode, sequence.offset, piece))
        samples = (sample for group in groups for sample in group)
        scores = [np.empty((2, sample.sampled_tokens), dtype=np.float32) for sample in samples]
        for rank_pieces in self.shards.gather(pieces):
            for episode, offset, piece in rank_pieces:
                scores[episode][:, offset : offset + piece.shape[1]] = piece
        return scores

    def logprobs(self, groups: Groups) -> Logprobs:
        scores = iter(self.scores(groups))
        return [[next(scores)[0].tolist() for _ in group] for group in groups]

    def _pass(self, batch: MicroBatch, tree: bool) -> tuple[Tensor, Tensor]:
        return self.shards.run(
            lambda: token_logprobs(self._network, batch, self._temperature, tree=tree)
        )
