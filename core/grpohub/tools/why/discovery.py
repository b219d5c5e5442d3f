"""Finding the behaviours that are worth measuring, in a sample of a run that is bounded in size."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from grpohub.tools.why.behaviours import Behaviour, events
from grpohub.tools.why.moves import window_edges
from grpohub.tools.why.phrases import Phrases, count_tokens
from grpohub.tools.why.quantities import END_CHARACTERS, quantities
from grpohub.tools.why.rollouts import Player, Rollout, RunRollouts
from grpohub.tools.why.selection import Candidate, Selector
from grpohub.tools.why.table import TableBuilder

SAMPLE_CHARACTERS = 16_000_000
CHARACTERS_OF_A_RECORD = 600
"""What an episode counts for besides its text, which bounds the number of short episodes."""
CHARACTERS_OF_A_TOKEN = 4
"""Memory grows with the tokens, so a text of symbols or of Chinese counts for more."""
SHORTLIST = 12


@dataclass(frozen=True)
class Shortlist:
    behaviours: dict[Behaviour, dict[int, list[Candidate]]]
    """Each with the near-duplicates of its rise, under 1, and of its fall, under -1."""
    tests: int
    """How many behaviours were looked at."""


def discover(run: RunRollouts) -> dict[Player, Shortlist]:
    samples = _sample(run)
    return {player: _shortlist(sample, len(samples)) for player, sample in samples.items()}


def _sample(run: RunRollouts) -> dict[Player, list[Rollout]]:
    """Groups, with an equal budget for each environment in each window of steps.

    A group is taken whole unless that would double the budget.
    """
    edges = window_edges(len(run.steps))
    budget = SAMPLE_CHARACTERS / (len(edges) * run.env_count)
    samples: dict[Player, list[Rollout]] = {}
    for start, end in itertools.pairwise(edges):
        spent = Counter[str]()
        for step in random.Random(0).sample(run.steps[start:end], end - start):
            groups = set()
            for rollout in run.of_step(step):
                env = rollout.player.env
                if spent[env] < budget * (2 if rollout.group in groups else 1):
                    groups.add(rollout.group)
                    rollout.prompt = rollout.prompt[-END_CHARACTERS:]
                    size = max(len(rollout.text), CHARACTERS_OF_A_TOKEN * count_tokens(rollout))
                    spent[env] += size + CHARACTERS_OF_A_RECORD
                    samples.setdefault(rollout.player, []).append(rollout)
            if sum(amount >= budget for amount in spent.values()) >= run.env_count:
                break
    return samples


def _shortlist(sample: list[Rollout], players: int) -> Shortlist:
    table = TableBuilder(sample).build()
    phrases = Phrases(sample, table)
    others = [*events(sample), *quantities(sample)]
    tried = [*others, *phrases.candidates()]
    tests = (len(others) + phrases.count) * players
    # A behaviour need not be beyond doubt here, since it is then measured on the whole run.
    selector = Selector(table, tests=1)
    moved = (candidate for pair in tried for candidate in selector.moved(*pair))
    chosen: dict[Behaviour, dict[int, list[Candidate]]] = {}
    for candidate in selector.distinct(moved, SHORTLIST):
        chosen.setdefault(candidate.behaviour, {})[candidate.move.sign] = candidate.duplicates
    return Shortlist({phrases.extended(each): chosen[each] for each in chosen}, tests)
