"""Pairs of episodes from one group, of which one shows a behaviour and the other does not."""

from dataclasses import dataclass

import numpy as np

from grpohub.secrets.redaction import redact_data
from grpohub.tools.why.behaviours import Behaviour
from grpohub.tools.why.rollouts import BOUNDARY, Player, Rollout, RunRollouts
from grpohub.tools.why.selection import Candidate
from grpohub.tools.why.table import Flags, Floats, Integers

PAIRS = 3
EXCERPT_CHARACTERS = 160


@dataclass(frozen=True)
class Excerpt:
    episode: int
    """Its place in its group, from 0."""
    reward: float | None
    text: str


@dataclass(frozen=True)
class Pair:
    step: int
    group: int
    task_id: str
    shown: Excerpt
    not_shown: Excerpt


def pairs_of(run: RunRollouts, player: Player, candidate: Candidate) -> list[Pair]:
    """From the groups nearest the middle of the move, and first those that paid as most did."""
    table = candidate.table
    hits = table.per_group(candidate.shown)
    mixed = np.flatnonzero((hits > 0) & (hits < table.group_sizes))
    values = np.zeros(len(table.groups))
    least = 0.0
    for payment in candidate.paid_by[:1]:
        least = abs(payment.advantage) / 2
        values = np.nan_to_num(table.rewards[payment.reward]) * candidate.move.sign
    means = (np.bincount(table.groups, values) / table.group_sizes)[table.groups]
    gains = np.bincount(table.groups, (values - means) * candidate.shown)[mixed]
    gains = gains / (hits * (1 - hits / table.group_sizes))[mixed]
    distances = np.abs(table.group_times[mixed] - candidate.move.cut)
    pairs = []
    for group in sorted(mixed[np.lexsort((distances, gains < least))[:PAIRS]]):
        members = np.flatnonzero(table.groups == group)
        positions = table.positions[_typical_pair(members, candidate.shown, values)].tolist()
        step = int(table.steps[table.group_times[group]])
        found = {r.position: r for r in run.of_step(step) if r.player == player}
        first, second = (found[position] for position in positions)
        places = table.positions[members].tolist()
        shown = _excerpt(first, places.index(first.position), candidate.behaviour)
        not_shown = _excerpt(second, places.index(second.position), candidate.behaviour)
        pairs.append(Pair(step, first.group, redact_data(first.task_id), shown, not_shown))
    return pairs


def _typical_pair(members: Integers, shown: Flags, values: Floats) -> list[int]:
    """The episodes with and without the behaviour whose values differ as the group's do."""
    with_it = members[shown[members]]
    without_it = members[~shown[members]]
    gaps = values[with_it, None] - values[without_it]
    first, second = np.unravel_index(np.abs(gaps - gaps.mean()).argmin(), gaps.shape)
    return [with_it[first], without_it[second]]


def _excerpt(rollout: Rollout, place: int, behaviour: Behaviour) -> Excerpt:
    text = rollout.text[1:-1].replace(BOUNDARY, "\n")
    middle = behaviour.find(rollout)
    start = max(min(middle - EXCERPT_CHARACTERS // 2, len(text) - EXCERPT_CHARACTERS), 0)
    end = start + EXCERPT_CHARACTERS
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    return Excerpt(place, rollout.reward, before + text[start:end] + after)
