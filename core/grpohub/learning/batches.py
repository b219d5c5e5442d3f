"""Cutting a step's episodes into micro-batches: prefix trees, or plain padded rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpohub.api.tokens import Branch
from grpohub.policy.tree import PrefixTree

# An episode that alone exceeds the budget sets the peak memory anyway, so a little more is
# allowed on top of it: that keeps a long prompt from running once for each of its replies.
OVERSIZE_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Sample:
    """One episode to learn from."""

    branches: Sequence[Branch]
    advantage: float

    @property
    def logprobs(self) -> list[float]:
        return [logprob for branch in self.branches for logprob in branch.logprobs]

    @property
    def inputs(self) -> list[list[int]]:
        """What the model must see of each branch: nothing follows from the last token."""
        return [branch.ids[:-1] for branch in self.branches]


def tree_batches(groups: Sequence[Sequence[Sample]], budget: int) -> Iterator[list[Sample]]:
    """Batches of at most `budget` distinct tokens. A group is split only if it cannot fit one."""
    batch: list[Sample] = []
    tree, largest = PrefixTree(), 0
    for group in groups:
        # In sorted order, episodes with the longest shared prefix lie next to each other.
        ordered = sorted(group, key=lambda sample: sample.inputs)
        together = _grow(PrefixTree(), ordered) <= budget
        for unit in [ordered] if together else [[sample] for sample in ordered]:
            largest = max(largest, 0 if together else _grow(PrefixTree(), unit))
            limit = budget if largest <= budget else OVERSIZE_ALLOWANCE * largest
            if _grow(tree, unit) > limit and batch:
                yield batch
                batch, tree = [], PrefixTree()
                size = _grow(tree, unit)
                largest = 0 if together else size
            batch += unit
    if batch:
        yield batch


def _grow(tree: PrefixTree, samples: Sequence[Sample]) -> int:
    for sample in samples:
        for ids in sample.inputs:
            tree.grow([], ids)
    return len(tree)


def plain_batches(samples: Sequence[Sample], budget: int) -> Iterator[list[Sample]]:
    """Batches of at most `budget` tokens with their padding, or of one episode."""
    batch: list[Sample] = []
    for sample in sorted(samples, key=longest_branch):
        rows = sum(len(other.branches) for other in (*batch, sample))
        if batch and rows * longest_branch(sample) > budget:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


def longest_branch(sample: Sample) -> int:
    return max(len(branch.ids) for branch in sample.branches)
