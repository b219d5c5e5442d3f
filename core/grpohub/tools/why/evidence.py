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
    trained = (column for key, column in table.rewards.items() if key.is_trained)
    totals = sum(map(np.nan_to_num, trained), np.zeros(len(table.groups))) * candidate.move.sign
    for payment in candidate.paid_by[:1]:
        least = abs(payment.advantage) / 2
        values = np.nan_to_num(table.rewards[payment.reward]) * candidate.move.sign
    means = (np.bincount(table.groups, values) / table.group_sizes)[table.groups]
    products = np.bincount(table.groups, (values - means) * candidate.shown)[mixed]
    gains = products / (hits * (1 - hits / table.group_sizes))[mixed]
    distances = np.abs(table.group_times[mixed] - candidate.move.cut)
    pairs = []
    for group in sorted(mixed[np.lexsort((distances, gains < least))[:PAIRS]]):
        members = np.flatnonzero(table.groups == group)
        pair = _typical_pair(members, candidate.shown, values, totals)
        step = int(table.steps[table.group_times[group]])
        found = {r.position: r for r in run.of_step(step) if r.player == player}
        first, second = (found[position] for position in table.positions[pair].tolist())
        # Both texts are shown at the same share of their lengths, where they can be compared.
        share = candidate.behaviour.find(first) / len(first.text)
        shown, not_shown = (_excerpt(each, share, candidate.behaviour) for each in (first, second))
        pairs.append(Pair(step, first.group, redact_data(first.task_id), shown, not_shown))
    return pairs


def _typical_pair(members: Integers, shown: Flags, values: Floats, totals: Floats) -> list[int]:
    """The episodes with and without it whose values, and total rewards, differ as is typical."""
    with_it = members[shown[members]]
    without_it = members[~shown[members]]
    gaps = np.stack([each[with_it, None] - each[without_it] for each in (values, totals)])
    distances = np.abs(gaps - gaps.mean(axis=(1, 2), keepdims=True)).sum(axis=0)
    first, second = np.unravel_index(distances.argmin(), distances.shape)
    return [int(with_it[first]), int(without_it[second])]


def _excerpt(rollout: Rollout, share: float, behaviour: Behaviour) -> Excerpt:
    text = rollout.text[1:-1].replace(BOUNDARY, "\n")
    middle = round(share * len(rollout.text))
    start = max(min(middle - EXCERPT_CHARACTERS // 2, len(text) - EXCERPT_CHARACTERS), 0)
    end = start + EXCERPT_CHARACTERS
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    if (before or after) and behaviour.is_length:
        after += f" ({len(text):,} characters in all)"
    return Excerpt(rollout.place, rollout.reward, before + text[start:end] + after)
