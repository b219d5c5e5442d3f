"""Cutting a step's episodes into micro-batches: prefix trees, or plain padded rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from grpohub.model.tree import Ints, PrefixTree
from grpohub.types.model_input import ModelInput
from grpohub.types.token_masks import TokenMask
from grpohub.types.tokens import Sample

# A branch that alone exceeds the budget sets the peak memory anyway, so a little more is
# allowed on top of it: that keeps a long prompt from running once for each of its replies.
OVERSIZE_ALLOWANCE = 1.25
PACKING_SHARE_ON_CPU = 0.3
PACKING_SHARE_ON_GPU = 0.5
"""The share of the budget that different groups fill together. More would only cost memory."""
WORTHWHILE_SHARE = 0.97
"""A group is split between ranks if the fullest then has at most this share of its tokens."""


@dataclass(frozen=True, eq=False)
class TrainingSequence:
    """One branch of an episode, ready for a forward pass."""

    episode: int
    """Its episode's index among all that were given."""
    offset: int
    """The number of tokens that the episode sampled in its earlier branches."""
    inputs: ModelInput
    """What the model must see. Nothing is predicted from the branch's last token."""
    trained: Ints
    """The positions of the sampled tokens."""
    targets: Ints
    """The ids of those tokens."""
    masks: Sequence[TokenMask | None]
    """What each of them was chosen from, where a grammar limited that."""


MicroBatch = list[TrainingSequence]
Unit = list[TrainingSequence]
"""Sequences that stay in one micro-batch: an episode, or one branch of an oversized one."""


def sequences_of(sample: Sample, episode: int) -> list[TrainingSequence]:
    sequences = []
    offset = 0
    for branch in sample.branches:
        inputs = branch.input.without_last_token()
        trained = np.array(branch.trained, dtype=np.int64)
        # This runs no Python for each token, and converts none of a long prompt's ids.
        targets = np.fromiter(map(branch.ids.__getitem__, branch.trained), dtype=np.int64)
        masks = list(map(branch.masks.get, branch.trained))
        sequences.append(TrainingSequence(episode, offset, inputs, trained, targets, masks))
        offset += len(trained)
    return sequences


def units_of(groups: Sequence[Sequence[Sample]], budget: int, tree: bool) -> list[list[Unit]]:
    """Each group's units. Episodes are numbered across the groups, in order."""
    cost = _distinct_tokens if tree else _padded_tokens
    units: list[list[Unit]] = []
    episode = 0
    for group in groups:
        units.append([])
        for sample in group:
            sequences = sequences_of(sample, episode)
            if len(sequences) > 1 and cost(sequences) > budget:
                units[-1] += [[sequence] for sequence in sequences]
            else:
                units[-1].append(sequences)
            episode += 1
    return units


def tree_batches(
    groups: Sequence[Sequence[Unit]], budget: int, packing_share: float = PACKING_SHARE_ON_GPU
) -> Iterator[MicroBatch]:
    """Batches of at most `budget` distinct tokens. A group is split only if it cannot fit one."""
    batch: MicroBatch = []
    tree = PrefixTree()
    for group in groups:
        for part in _parts(group, budget):
            sequences = _flatten(part)
            if _grow(tree, sequences) > packing_share * budget and batch:
                yield batch
                batch = []
                tree = PrefixTree()
                _grow(tree, sequences)
            batch += sequences
    if batch:
        yield batch


def plain_batches(groups: Sequence[Sequence[Unit]], budget: int) -> Iterator[MicroBatch]:
    """Batches of at most `budget` tokens with their padding, or of one sequence."""
    batch: MicroBatch = []
    for unit in sorted((unit for group in groups for unit in group), key=_longest):
        if batch and (len(batch) + len(unit)) * _longest(unit) > budget:
            yield batch
            batch = []
        batch += unit
    if batch:
        yield batch


def shares(
    groups: Sequence[Sequence[Unit]], budget: int, ranks: int, tree: bool
) -> list[list[list[Unit]]]:
    """Each rank's groups: the largest go first, each to the rank with the fewest tokens so far.

    A group is split if it would not fit one micro-batch anyway, or if the ranks then end sooner.
    """
    parts = [part for group in groups for part in _parts(group, budget)]
    if not tree:
        parts = [[unit] for part in parts for unit in part]
    sizes = [_distinct_tokens(_flatten(part)) for part in parts]
    loads = [0] * ranks
    parts_by_rank: list[list[list[Unit]]] = [[] for _ in range(ranks)]
    for size, part in sorted(zip(sizes, parts, strict=True), key=lambda pair: -pair[0]):
        rank = loads.index(min(loads))
        loads[rank] += size
        parts_by_rank[rank].append(part)
    for _ in range(2 * ranks):
        if not _even_out(parts_by_rank, loads):
            break
    return parts_by_rank


def _even_out(parts_by_rank: list[list[list[Unit]]], loads: list[int]) -> bool:
    """Move some units from the fullest rank to the emptiest, if that is worth their prompt."""
    fullest = loads.index(max(loads))
    emptiest = loads.index(min(loads))
    part = max(parts_by_rank[fullest], key=len, default=[])
    if len(part) < 2 or loads[emptiest] > WORTHWHILE_SHARE * loads[fullest]:
        return False
    heads = _running_sizes(part)
    tails = _running_sizes(part[::-1])[::-1]
    loads_after = {
        cut: (loads[fullest] - heads[-1] + heads[cut - 1], loads[emptiest] + tails[cut])
        for cut in range(1, len(part))
    }
    cut = min(loads_after, key=lambda cut: max(loads_after[cut]))
    if max(loads_after[cut]) > WORTHWHILE_SHARE * loads[fullest]:
        return False
    loads[fullest], loads[emptiest] = loads_after[cut]
    parts_by_rank[emptiest].append(part[cut:])
    del part[cut:]
    return True


def _running_sizes(units: Sequence[Unit]) -> list[int]:
    """The distinct tokens of the first unit, of the first two, and so on."""
    tree = PrefixTree()
    return [_grow(tree, unit) for unit in units]


def _parts(group: Sequence[Unit], budget: int) -> Iterator[list[Unit]]:
    part: list[Unit] = []
    tree = PrefixTree()
    limit = float(budget)
    # In sorted order, units with the longest shared prefix lie next to each other.
    for unit in sorted(group, key=lambda unit: [sequence.inputs.key for sequence in unit]):
        if part and _grow(tree, unit) > limit:
            yield part
            part = []
            tree = PrefixTree()
        if not part:
            alone = _grow(tree, unit)
            limit = budget if alone <= budget else OVERSIZE_ALLOWANCE * alone
        part.append(unit)
    if part:
        yield part


def _grow(tree: PrefixTree, sequences: Iterable[TrainingSequence]) -> int:
    for sequence in sequences:
        tree.insert(sequence.inputs)
    return len(tree)


def _flatten(units: Iterable[Unit]) -> list[TrainingSequence]:
    return [sequence for unit in units for sequence in unit]


def _distinct_tokens(sequences: Sequence[TrainingSequence]) -> int:
    return _grow(PrefixTree(), sequences)


def _padded_tokens(sequences: Sequence[TrainingSequence]) -> int:
    return len(sequences) * _longest(sequences)


def _longest(sequences: Sequence[TrainingSequence]) -> int:
    """The length of the longest branch, with its last token."""
    return 1 + max(len(sequence.inputs) for sequence in sequences)
