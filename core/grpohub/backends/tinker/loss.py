"""Computing the loss on this machine from a server's log-probs, and its gradient for each token.

By the chain rule, any loss of the log-probs has the gradient of a weighted sum of them. So the
server needs only those weights, and the loss and its averaging are the local backend's own code.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpohub.algorithm.diagnostics import Staleness
from grpohub.api.parts import LossBatch
from grpohub.backends.local.learning.batches import MicroBatch, units_of
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import Scores
from grpohub.backends.local.learning.shards import Shards
from grpohub.backends.protocol import Groups, LossConfig
from grpohub.backends.tinker.adapter import Floats, WeightedSequence
from grpohub.errors import RunError, UsageError
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample


class _NeedsEntropy(UsageError):
    pass


class _MissingEntropy(Tensor):
    """Stands for `batch.entropy`, and raises on any use, so that no loss reads a wrong value."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise _NeedsEntropy(
            "the loss uses batch.entropy, but a Tinker server gives only the sampled tokens' "
            "log-probs; choose another algorithm.loss, or backend = local."
        )


class _GivenLogprobs:
    """A `LogprobSource` whose log-probs are leaf tensors, one for each branch."""

    def __init__(self, logprobs: Sequence[Tensor]) -> None:
        self.shards = Shards()
        self._logprobs = logprobs

    def micro_batches(self, groups: Groups) -> list[MicroBatch]:
        """One micro-batch for each group, with the branches in their order."""
        units = units_of(groups, budget=sys.maxsize, tree=False)
        return [[sequence for unit in group for sequence in unit] for group in units if group]

    def passes(self, batches: list[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor, Tensor]]:
        rows = iter(self._logprobs)
        for batch in batches:
            logprobs = torch.cat([next(rows)[sequence.trained - 1] for sequence in batch])
            yield batch, logprobs, torch.zeros_like(logprobs)

    def scores(self, groups: Groups) -> list[Scores]:
        raise AssertionError("No episode is split between micro-batches.")


def branches_of(groups: Groups) -> list[Branch]:
    return [branch for group in groups for sample in group for branch in sample.branches]


def weigh_tokens(
    groups: Groups, logprobs: Sequence[Floats], loss: LossConfig, staleness: Staleness | None = None
) -> tuple[list[WeightedSequence], dict[str, float]]:
    """The sequences with each token's weight, and the loss's metrics.

    `logprobs` has a row for each branch, with the log-prob of each id but the first.
    """

    def without_entropy(batch: LossBatch) -> Any:
        return loss.objective.loss(replace(batch, entropy=_MissingEntropy()))

    leaves = [torch.tensor(row, requires_grad=True) for row in logprobs]
    objective = replace(loss.objective, loss=without_entropy)
    accumulator = GradientAccumulator(_GivenLogprobs(leaves), objective, loss.average)
    metrics = accumulator.backward(groups, staleness)
    sequences = []
    for branch, row, leaf in zip(branches_of(groups), logprobs, leaves, strict=True):
        assert leaf.grad is not None
        sequences.append(WeightedSequence(branch.ids, row, -leaf.grad.numpy()))
    return sequences, metrics


def check_loss(loss: LossConfig) -> None:
    """Refuse a loss that needs more than the sampled tokens' log-probs at temperature 1."""
    if loss.temperature != 1:
        raise UsageError(
            f"a Tinker server's trainer gives log-probs only at temperature 1, so training at "
            f"sampling.temperature = {loss.temperature:g} would be off-policy; set it to 1. "
            "eval.temperature may be anything."
        )
    if loss.objective.entropy_bonus:
        raise UsageError(
            "a Tinker server gives no entropy, which algorithm.entropy_bonus needs; set it to 0, "
            "or use backend = local."
        )
    branch = Branch(ModelInput([0, 0, 0]), trained=[1, 2], logprobs=[-1.0, -1.0])
    group = [Sample([branch], value, ref_logprobs=branch.logprobs) for value in (1.0, -1.0)]
    logprobs = [np.array(branch.logprobs, np.float32)] * len(group)
    try:
        weigh_tokens([group], logprobs, loss)
    except RunError as error:
        # Any other failure may be due to these made-up tokens, and is left to show on real ones.
        if isinstance(error.__cause__, _NeedsEntropy):
            raise UsageError(str(error.__cause__)) from error
