"""The judge that scores a whole group in one request."""

import itertools
import random
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

import grpohub as gh
from grpohub_rewards.judges.base import BaseJudge
from grpohub_rewards.judges.candidates import Candidate, content_hash
from grpohub_rewards.judges.prompts import ShownTask, joined
from grpohub_rewards.judges.verdicts import (
    DIGITS,
    JudgeFailed,
    NoVerdict,
    Prompt,
    Rejected,
    Scores,
)

HOW_TO_RANK = (
    " Compare them, and give each a score. Their order is random. A better one gets a higher "
    "score, and the gap between two scores shows how much better."
)


@gh.group_reward
@dataclass(kw_only=True, eq=False)
class RankingJudge(BaseJudge):
    """A score from 0 to 1 for each episode, from one request that shows the whole group.

    The episodes are shuffled, so that position bias favours none. Scores compare only within
    a group.
    """

    ranks_within_group = True

    def __post_init__(self) -> None:
        if not self.question:
            subject = "image" if self.image else "reply"
            self.question = f"How well does each {subject} do what the task asks?"
            if self.image:
                self.question = "The task: {prompt}\n" + self.question
        self._connect(DIGITS)

    def __call__(self, episodes: list[gh.Episode]) -> list[float | None]:
        if not episodes:
            return []
        task = self._task(episodes)
        instruction = joined(*self._rubric_and(self.question, task), HOW_TO_RANK)
        candidates = [self._candidate(episode, task) for episode in episodes]
        scores: dict[Candidate | None, float | None] = {None: 0.0}
        if len(set(candidates)) == 1:
            scores.setdefault(candidates[0], 0.5)
        else:
            shown = _shuffled(task.task, candidates)
            scores.update(zip(shown, self._scores(task, shown, instruction), strict=True))
        return [scores[candidate] for candidate in candidates]

    def _scores(
        self, task: ShownTask, group: Sequence[Candidate], instruction: Prompt
    ) -> Sequence[float | None]:
        """If the judge cannot take the group, each episode is shown alone to find the cause."""
        if (together := self._together(task, group, instruction)) is not None:
            return together

        def alone(candidate: Candidate) -> float | Rejected | None:
            try:
                scores = self._ask(task, {"A": candidate}, instruction, ["A"])
            except Rejected as rejection:
                return rejection
            return None if scores is None else scores["A"]

        # Its threads are daemons, unlike an executor's, so a server that hangs holds no exit up.
        with ThreadPool(self._backend.concurrency) as pool:
            outcomes = dict(zip(group, pool.map(alone, group, chunksize=1), strict=True))
        rest = [candidate for candidate in group if isinstance(outcomes[candidate], float)]
        if 1 < len(rest) < len(group):
            together = self._together(task, rest, instruction)
        if together is not None:
            outcomes.update(zip(rest, together, strict=True))
        elif len(rest) > 1:
            self._warn_once(
                "The judge cannot rank a group in one request, so its episodes are scored one at "
                "a time. Give it a longer context, or lower batch.group_size."
            )
        return [0.0 if isinstance(each, Rejected) else each for each in outcomes.values()]

    def _together(
        self, task: ShownTask, group: Sequence[Candidate], instruction: Prompt
    ) -> Sequence[float | None] | None:
        """None if an episode may be why the judge gives no scores."""
        named: Mapping[str, Candidate] = dict(zip(_names(), group, strict=False))
        try:
            scores = self._ask_shortening(task, named, instruction, list(named))
        except (Rejected, NoVerdict):
            return None
        except JudgeFailed as failure:
            self._note_failure(failure)
            return [None] * len(group)
        return [scores[name] for name in named]

    def _request(self, prompt: Prompt, names: Sequence[str]) -> Scores:
        return self._backend.score(prompt, names)


def _shuffled(task: gh.Task, candidates: Sequence[Candidate | None]) -> list[Candidate]:
    """Each distinct candidate once, in an order that is seeded by the task and the whole group."""
    seed = ascii(task.id).encode() + b"".join(sorted(map(content_hash, candidates)))
    distinct = [candidate for candidate in dict.fromkeys(candidates) if candidate is not None]
    # A win rate asks about a pair in both orders, which must stay two for a bias to cancel.
    if len(candidates) > 2:
        distinct.sort(key=content_hash)
    random.Random(seed).shuffle(distinct)
    return distinct


def _names() -> Iterator[str]:
    """A to Z, then AA, AB and so on."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_uppercase, repeat=length))
