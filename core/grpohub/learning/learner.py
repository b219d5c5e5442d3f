"""One step's gradient, accumulated over micro-batches."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpohub.algorithm.diagnostics import k3
from grpohub.api.errors import RunError
from grpohub.api.parts import LossBatch
from grpohub.api.tokens import Sample
from grpohub.learning.batches import longest_branch, plain_batches, tree_batches
from grpohub.learning.logprobs import token_logprobs
from grpohub.policy.network import Network

log = logging.getLogger(__name__)

# Past this length a tree's masks and gathered keys cost more than a causal kernel that needs none.
LONGEST_TREE_EPISODE = 4096


class Learner:
    """Computes the loss, averaged over all trained tokens of a step, and its gradient."""

    def __init__(
        self,
        network: Network,
        loss: Callable[[LossBatch], Any],
        temperature: float,
        token_budget: int,
        prefix_tree: bool = True,
    ) -> None:
        self._network, self._loss = network, loss
        self._temperature, self._budget = temperature, token_budget
        self._tree = prefix_tree and not network.no_tree
        self._told_of_long_episodes = False
        if prefix_tree and network.no_tree:
            log.info("Learning from plain batches, not a prefix tree: %s.", network.no_tree)

    def backward(self, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        """Add the step's gradient to the parameters' `grad`, and return its metrics."""
        tokens = sum(len(sample.logprobs) for group in groups for sample in group)
        means: dict[str, Any] = defaultdict(float)
        for samples, tree in self._micro_batches(groups):
            batch = self._loss_batch(samples, tree)
            losses, metrics = _checked(self._loss(batch), batch)
            (_total(losses, batch) / tokens).backward()
            values = {f"loss/{name}": value for name, value in metrics.items()}
            for name, value in {"loss": losses, "staleness/kl": _gap(batch), **values}.items():
                means[name] += _total(value, batch).detach() / tokens
        return {name: float(mean) for name, mean in means.items()} | {"tokens/trained": tokens}

    @torch.no_grad()
    def staleness(self, sample: Sample) -> float:
        """`staleness/kl` of one episode, for a step that trains on nothing."""
        batch = self._loss_batch([sample], tree=False)
        return float(_gap(batch).mean())

    def _micro_batches(
        self, groups: Sequence[Sequence[Sample]]
    ) -> Iterator[tuple[list[Sample], bool]]:
        limit = LONGEST_TREE_EPISODE if self._tree else 0
        short = [[s for s in group if longest_branch(s) <= limit] for group in groups]
        long = [s for group in groups for s in group if longest_branch(s) > limit]
        if self._tree and long and not self._told_of_long_episodes:
            log.info("Episodes over %d tokens are learned from plain batches.", limit)
            self._told_of_long_episodes = True
        yield from ((batch, True) for batch in tree_batches(short, self._budget))
        yield from ((batch, False) for batch in plain_batches(long, self._budget))

    def _loss_batch(self, samples: Sequence[Sample], tree: bool) -> LossBatch:
        logprobs, entropy = token_logprobs(self._network, samples, self._temperature, tree=tree)
        rows = [torch.tensor(sample.logprobs) for sample in samples]
        sampled = pad_sequence(rows, batch_first=True).to(logprobs)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(logprobs)
        advantages = logprobs.new_tensor([sample.advantage for sample in samples])[:, None] * mask
        return LossBatch(
            logprobs=logprobs,
            old_logprobs=sampled,
            sampler_logprobs=sampled,
            advantages=advantages,
            mask=mask,
            entropy=entropy,
        )


def _gap(batch: LossBatch) -> Tensor:
    return k3(batch.logprobs.detach() - batch.sampler_logprobs)


def _total(value: Tensor | float, batch: LossBatch) -> Tensor:
    """The sum over trained tokens. A single number counts once for each of them."""
    return torch.where(batch.mask.bool(), value, 0.0).sum()


def _checked(result: Any, batch: LossBatch) -> tuple[Tensor, Mapping[str, Tensor | float]]:
    match result:
        case (Tensor() as losses, Mapping() as metrics) if (
            losses.shape == batch.mask.shape and losses.requires_grad
        ):
            return losses, metrics
    raise RunError(
        "a loss must return (losses, metrics): a tensor of shape [episodes, tokens] that depends "
        "on batch.logprobs, and a dict. The learner does the averaging."
    )
