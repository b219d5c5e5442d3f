"""Pairs of episodes from one group, of which one shows a behaviour and the other does not."""

from dataclasses import dataclass

import numpy as np

from grpohub.secrets.redaction import redact_data
from grpohub.tools.why.behaviours import Behaviour
from grpohub.tools.why.rollouts import BOUNDARY, Player, Rollout, RunRollouts
from grpohub.tools.why.selection import Candidate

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
    """From the groups nearest the middle of the move, and first those that paid for it."""
    table = candidate.table
    hits = table.per_group(candidate.shown)
    mixed = np.flatnonzero((hits > 0) & (hits < table.group_sizes))
    values = np.zeros(len(table.groups))
    for payment in candidate.paid_by[:1]:
        values = np.nan_to_num(table.rewards[payment.reward]) * candidate.move.sign
    means = (np.bincount(table.groups, values) / table.group_sizes)[table.groups]
    gains = np.bincount(table.groups, (values - means) * candidate.shown)[mixed]
    distances = np.abs(table.group_times[mixed] - candidate.move.cut)
    pairs = []
    for group in sorted(mixed[np.lexsort((distances, gains <= 1e-9))[:PAIRS]]):
        members = np.flatnonzero(table.groups == group)
        positions = []
        for side in (members[candidate.shown[members]], members[~candidate.shown[members]]):
            # The episode with the middle reward is the typical one of its kind.
            typical = side[np.argsort(values[side], kind="stable")[len(side) // 2]]
            positions.append(int(table.positions[typical]))
        step = int(table.steps[table.group_times[group]])
        found = {r.position: r for r in run.of_step(step) if r.player == player}
        first, second = (found[position] for position in positions)
        places = table.positions[members].tolist()
        shown = _excerpt(first, places.index(first.position), candidate.behaviour)
        not_shown = _excerpt(second, places.index(second.position), candidate.behaviour)
        pairs.append(Pair(step, first.group, redact_data(first.task_id), shown, not_shown))
    return pairs


def _excerpt(rollout: Rollout, place: int, behaviour: Behaviour) -> Excerpt:
    text = rollout.text[1:-1].replace(BOUNDARY, "\n")
    middle = behaviour.find(rollout)
    start = max(min(middle - EXCERPT_CHARACTERS // 2, len(text) - EXCERPT_CHARACTERS), 0)
    end = start + EXCERPT_CHARACTERS
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    return Excerpt(place, rollout.reward, before + text[start:end] + after)
