"""The judge that compares a group's episodes with each other."""

import copy
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Self

from pydantic import PositiveInt

import grpohub as gh
from grpohub_rewards.judges.base import BaseJudge
from grpohub_rewards.judges.candidates import Candidate, Reply, blank, content_hash, own_length
from grpohub_rewards.judges.prompts import ShownTask
from grpohub_rewards.judges.verdicts import Prompt, Rejected, VerdictProbs

VERDICTS = ("A", "B")


@gh.group_reward
@dataclass(kw_only=True, eq=False)
class PairwiseJudge(BaseJudge):
    """Each episode's chance of winning against the others of its group, from 0 to 1.

    Every pair is shown in both orders, which cancels position bias.
    """

    max_pairs: PositiveInt = 28

    ranks_within_group = True

    def __post_init__(self) -> None:
        if not self.question:
            subject = "image" if self.image else "reply"
            self.question = f"Which {subject} does better what the task asks?"
            if self.image:
                self.question = "The task: {prompt}\n" + self.question
        self._connect(VERDICTS)
        # One group at a time fills the back end, and none spends its time limit waiting.
        self.concurrency = 1

    def for_pairs(self) -> Self:
        """The judge for win rates. One pair cannot fill the back end, so it takes several."""
        judge = copy.copy(self)
        judge.concurrency = self._backend.concurrency
        return judge

    def __call__(self, episodes: list[gh.Episode]) -> list[float | None]:
        if not episodes:
            return []
        task = self._task(episodes)
        instruction = self._instruction(self.question, task, VERDICTS)
        candidates = [self._candidate(episode, task) for episode in episodes]
        # Candidates are sorted by content hash, so a group's order does not decide its pairs.
        present = sorted(
            (n for n, candidate in enumerate(candidates) if candidate is not None),
            key=lambda n: content_hash(candidates[n]),
        )
        pairs = [(present[a], present[b]) for a, b in _pairs(len(present), self.max_pairs)]

        def compare(pair: tuple[int, int]) -> float | None:
            first, second = (candidates[n] or Reply("") for n in pair)
            return self._first_wins(task, first, second, instruction)

        # Its threads are daemons, unlike an executor's, so a server that hangs holds no exit up.
        with ThreadPool(self._backend.concurrency) as pool:
            outcomes = pool.map(compare, pairs, chunksize=1)
        results: dict[int, list[float]] = {n: [] for n in present}
        for (first, second), outcome in zip(pairs, outcomes, strict=True):
            if outcome is not None:
                results[first].append(outcome)
                results[second].append(1 - outcome)
        return [
            _win_rate(results.get(n), len(present), len(episodes)) for n in range(len(episodes))
        ]

    def _first_wins(
        self, task: ShownTask, first: Candidate, second: Candidate, instruction: Prompt
    ) -> float | None:
        if first == second:
            return 0.5
        try:
            in_order = self._ask_about(task, first, second, instruction)
            swapped = in_order and self._ask_about(task, second, first, instruction)
        except Rejected:
            return self._first_wins_unjudged(task, first, second, instruction)
        return (in_order["A"] + swapped["B"]) / 2 if in_order and swapped else None

    def _first_wins_unjudged(
        self, task: ShownTask, first: Candidate, second: Candidate, instruction: Prompt
    ) -> float | None:
        """Of a rejected pair, the one loses that is rejected alone too, or else the longer."""
        ranks = []
        for candidate in (first, second):
            try:
                if self._ask_about(task, candidate, blank(candidate), instruction) is None:
                    return None
                is_rejected = False
            except Rejected:
                is_rejected = True
            ranks.append((is_rejected, own_length(candidate)))
        return 0.5 if ranks[0] == ranks[1] else float(ranks[0] < ranks[1])

    def _ask_about(
        self, task: ShownTask, first: Candidate, second: Candidate, instruction: Prompt
    ) -> VerdictProbs | None:
        return self._ask(task, {"A": first, "B": second}, instruction, VERDICTS)


def _pairs(count: int, pairs_left: int) -> Iterator[tuple[int, int]]:
    """Neighbours on a ring, then those two apart, and so on: whole rings only, and at least one."""
    for distance in range(1, count // 2 + 1):
        starts = range(count // 2 if 2 * distance == count else count)
        pairs_left -= len(starts)
        if pairs_left < 0 and distance > 1:
            return
        yield from ((start, (start + distance) % count) for start in starts)


def _win_rate(results: list[float] | None, present: int, size: int) -> float | None:
    """An episode's win rate. One with nothing to judge loses to all the others."""
    if results is None:
        return 0.0
    if present == 1:
        return 1.0 if size > 1 else 0.5
    if not results:
        return None
    return (statistics.fmean(results) * (present - 1) + size - present) / (size - 1)
