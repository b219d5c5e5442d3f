"""Running a model over recorded episodes, one micro-batch at a time."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from grpohub.api.tokens import Sample
from grpohub.learning.batches import longest_branch, plain_batches, tree_batches
from grpohub.learning.logprobs import token_logprobs
from grpohub.policy.network import Network

log = logging.getLogger(__name__)

# Past this length a tree's masks and gathered keys cost more than a causal kernel that needs none.
LONGEST_TREE_EPISODE = 4096

Groups = Sequence[Sequence[Sample]]


class Reader:
    """Gives the log-probs of sampled tokens at the sampling temperature."""

    def __init__(
        self, network: Network, temperature: float, token_budget: int, prefix_tree: bool = True
    ) -> None:
        self._network, self._temperature, self._budget = network, temperature, token_budget
        self._tree = prefix_tree and not network.no_tree
        self._told_of_long_episodes = False
        if prefix_tree and network.no_tree:
            log.info("Learning from plain batches, not a prefix tree: %s.", network.no_tree)

    def passes(self, groups: Groups) -> Iterator[tuple[list[Sample], Tensor, Tensor]]:
        """Each micro-batch, with its log-probs and entropies as [episodes, tokens]."""
        for samples, tree in self._micro_batches(groups):
            yield samples, *token_logprobs(self._network, samples, self._temperature, tree=tree)

    @torch.no_grad()
    def logprobs(self, groups: Groups) -> list[list[list[float]]]:
        """For each sampled token of each episode of each group."""
        found = {
            id(sample): row[: len(sample.logprobs)]
            for samples, logprobs, _ in self.passes(groups)
            for sample, row in zip(samples, logprobs.tolist(), strict=True)
        }
        return [[found[id(sample)] for sample in group] for group in groups]

    def _micro_batches(self, groups: Groups) -> Iterator[tuple[list[Sample], bool]]:
        limit = LONGEST_TREE_EPISODE if self._tree else 0
        short = [[s for s in group if longest_branch(s) <= limit] for group in groups]
        long = [s for group in groups for s in group if longest_branch(s) > limit]
        if self._tree and long and not self._told_of_long_episodes:
            log.info("Episodes over %d tokens are learned from plain batches.", limit)
            self._told_of_long_episodes = True
        yield from ((batch, True) for batch in tree_batches(short, self._budget))
        yield from ((batch, False) for batch in plain_batches(long, self._budget))
