"""Cutting the chains of a prefix tree into segments, each of which starts from a known state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from grpohub.model.tree import Ints

MAX_REPEATED_TOKENS = 32
"""A branch repeats up to this many of its parent's tokens in the recurrence, to spare it a cut.

The replies of a group part within their first few tokens. A cut for each would make each wait for
the one before it.
"""


class Segment(NamedTuple):
    tokens: Ints
    """Places in the pass. The first `repeated` of them belong to another segment too."""
    repeated: int
    source: int
    """In the first level, its chain. In a later one, its parent's index in the level before."""


class _Start(NamedTuple):
    level: int
    source: int
    repeated: Ints


def segment_levels(
    lengths: Sequence[int], parents: Sequence[int], ends: Iterable[int]
) -> list[list[Segment]]:
    """The segments by depth. Those of one level can run together.

    The chains have these `lengths` and lie end to end. Each continues the token at its place in
    `parents`, or a state from outside if that is -1. A segment ends at each place in `ends`.
    """
    children = defaultdict(list)
    for chain, parent in enumerate(parents):
        children[parent].append(chain)
    ends = set(ends)
    events = np.array(sorted(children.keys() | ends))
    starts = {chain: _Start(0, chain, np.arange(0)) for chain in children[-1]}
    levels: dict[int, list[Segment]] = defaultdict(list)

    def cut(start: _Start, first: int, stop: int) -> _Start:
        tokens = np.concatenate([start.repeated, np.arange(first, stop)])
        levels[start.level].append(Segment(tokens, len(start.repeated), start.source))
        return _Start(start.level + 1, len(levels[start.level]) - 1, np.arange(0))

    stop = 0
    for chain, length in enumerate(lengths):
        start = starts[chain]
        first = stop
        stop = first + length
        for place in events[slice(*events.searchsorted([first, stop]))].tolist():
            if place in ends or len(start.repeated) + place - first >= MAX_REPEATED_TOKENS:
                start = cut(start, first, place + 1)
                first = place + 1
            repeated = np.concatenate([start.repeated, np.arange(first, place + 1)])
            starts |= dict.fromkeys(children[place], start._replace(repeated=repeated))
        if first < stop:
            cut(start, first, stop)
    return [levels[level] for level in range(len(levels))]
