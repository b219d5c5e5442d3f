"""Checks, task by task, that the reference solution earns the reward."""

import dataclasses
import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from grpohub.api.env import SingleTurnEnv
from grpohub.rollout.tasks import Split
from grpohub.rollout.turn import Turn
from grpohub.tools.check.findings import EQUAL, Finding, example, short
from grpohub.tools.check.scripted import JUNK, Script, ScriptRunner, always, has_played, solve
from grpohub.types.episode import Episode
from grpohub.types.task import Task
from grpohub.types.trajectory import SeededTask

WHOLE_SPLIT = 10_000
"""A split of up to this many tasks is run whole. A larger one is likely to be generated."""
SAMPLED_TASKS = 128
JUDGED_TASKS = 16
BATCH_SIZE = 32
MAX_LATER_TURNS = 1000
"""No batch starts once the episodes have taken this many turns beyond their first."""
SECONDS = 30
RETRIED_TASKS = 8
RETRY_SEEDS = 8

_FINAL_VALUE = re.compile(r"#### *+([^\n#]++)\s*+\Z")
"""How a worked solution ends in GSM8K and the datasets that follow it."""


class _Attempt(NamedTuple):
    """The episodes of `solve` and of junk on one task, with one seed."""

    task: SeededTask
    solved: Episode
    junk: Episode


class GoldCheck:
    """Runs `solve` and junk on as many of the tasks as is cheap."""

    def __init__(self, runner: ScriptRunner, splits: Mapping[str, Sequence[Task]]) -> None:
        self._runner = runner
        self._weights = runner.weights
        self._has_default_solve = type(runner.spec.env).solve is SingleTurnEnv.solve
        self.tasks_left = 0
        """How many tasks did not run because the time was up."""
        self._attempts = self._run_within_budget(self._choose_tasks(splits))
        scored = [attempt for attempt in self._attempts if _is_scored(attempt)]
        self._usually_earned = [
            label
            for label in self._weights
            if sum(self._gain(attempt, label) > EQUAL for attempt in scored) > len(scored) / 2
        ]
        """The rewards that pay `solve` more than junk on most tasks."""
        terms = [
            weight * (episode.rewards[label] or 0)
            for attempt in scored
            for episode in (attempt.solved, attempt.junk)
            for label, weight in self._weights.items()
        ]
        self._has_only_penalties = any(terms) and max(terms) <= 0

    def findings(self) -> Iterator[Finding]:
        if unscored := [attempt for attempt in self._attempts if attempt.solved.reward is None]:
            yield Finding(
                "gold-unscored",
                f"The episode of `solve` is unscored on {self._listing(unscored)}, in "
                f"{unscored[0].solved.error}",
                example(unscored[0].solved),
                "Correct or remove those tasks, or use a reward that can read their answers.",
            )
        missed = [attempt for attempt in self._attempts if self._missed_rewards(attempt)]
        # A judge's mistakes come last, so that they cannot hide an exact reward's.
        missed.sort(key=self._is_judges_miss)
        retried = missed[:RETRIED_TASKS]
        if confirmed := self._missed_on_every_seed(retried):
            depends_on_chance = len(confirmed) < len(retried)
            is_certain = not (depends_on_chance or self._is_judges_miss(confirmed[0]))
            yield self._finding(confirmed if depends_on_chance else missed, is_certain)

    def _choose_tasks(self, splits: Mapping[str, Sequence[Task]]) -> list[SeededTask]:
        """The tasks to run, alternating between the splits so that a deadline cuts both alike."""
        spec = self._runner.spec
        by_split = []
        for name, tasks in splits.items():
            limit = WHOLE_SPLIT if len(Split(spec.env, name)) <= WHOLE_SPLIT else SAMPLED_TASKS
            chosen = enumerate(tasks[: JUDGED_TASKS if self._runner.judges else limit])
            by_split.append([SeededTask(t, (spec.settings.seed, name, n), n) for n, t in chosen])
        return [task for tasks in itertools.zip_longest(*by_split) for task in tasks if task]

    def _run_within_budget(self, tasks: Sequence[SeededTask]) -> list[_Attempt]:
        deadline = time.monotonic() + SECONDS
        attempts = []
        later_turns = 0
        for start in range(0, len(tasks), BATCH_SIZE):
            batch = self._run(tasks[start : start + BATCH_SIZE])
            attempts += batch
            later_turns += sum(len(e.step_rewards[1:]) for a in batch for e in (a.solved, a.junk))
            if later_turns > MAX_LATER_TURNS:
                break
            if time.monotonic() > deadline:
                self.tasks_left = len(tasks[start + BATCH_SIZE :])
                break
        return attempts

    def _run(self, tasks: Sequence[SeededTask]) -> list[_Attempt]:
        """The attempts at the tasks for which `solve` has a reply."""
        if not self._has_default_solve:
            return self._run_script(tasks, solve)
        # A worked solution always matches itself, but a policy can only give its final value.
        attempts = self._run_script(tasks, _final_value_after(""))
        for index, attempt in enumerate(attempts):
            if _final_value(attempt.task.task) and not _beats_junk(attempt):
                (attempts[index],) = self._run_script([attempt.task], _final_value_after("#### "))
        return attempts

    def _run_script(self, tasks: Sequence[SeededTask], script: Script) -> list[_Attempt]:
        solved, junk = self._runner.run(tasks, script, always(JUNK))
        attempts = itertools.starmap(_Attempt, zip(tasks, solved, junk, strict=True))
        return [attempt for attempt in attempts if has_played(attempt.solved)]

    def _gain(self, attempt: _Attempt, label: str) -> float:
        difference = (attempt.solved.rewards[label] or 0) - (attempt.junk.rewards[label] or 0)
        return self._weights[label] * difference

    def _missed_rewards(self, attempt: _Attempt) -> list[str]:
        """The labels of the rewards that `solve` should have earned, and did not."""
        if not _is_scored(attempt):
            return []
        if self._has_only_penalties and attempt.solved.reward == 0:
            return []
        missed = [label for label in self._usually_earned if self._gain(attempt, label) <= EQUAL]
        if not _beats_junk(attempt):
            return missed or list(self._weights)
        # A reward for the format must not hide that the answer itself earns nothing.
        if self._runner.max_turns == 1 and attempt.task.task.answer is not None:
            unpaid = (label for label in missed if not attempt.solved.rewards[label])
            return [label for label in unpaid if self._weights[label] > 0]
        return []

    def _is_judges_miss(self, attempt: _Attempt) -> bool:
        return self._runner.judges.issuperset(self._missed_rewards(attempt))

    def _missed_on_every_seed(self, missed: Sequence[_Attempt]) -> list[_Attempt]:
        """The misses that repeat on other seeds, since even the best policy may lose by chance."""
        judged = [attempt for attempt in missed if self._is_judges_miss(attempt)]
        remaining = [attempt for attempt in missed if not self._is_judges_miss(attempt)]
        for retry in range(RETRY_SEEDS):
            reseeded = [
                dataclasses.replace(
                    attempt.task, seed_key=(*attempt.task.seed_key, retry), number=n
                )
                for n, attempt in enumerate(remaining)
            ]
            again = self._run(reseeded)
            remaining = [remaining[a.task.number] for a in again if self._missed_rewards(a)]
        return remaining + judged

    def _finding(self, missed: Sequence[_Attempt], is_certain: bool) -> Finding:
        first = missed[0]
        labels = ", ".join(map(repr, self._missed_rewards(first)))
        fix = "Correct or remove those tasks, or use a reward that accepts their answers."
        if self._has_default_solve:
            fix += " The default `solve` only repeats task.answer; define it if a reply needs more."
        return Finding(
            "gold-unrewarded",
            f"`solve` earns no more than junk from the reward {labels} on {self._listing(missed)}.",
            f"{example(first.solved)}; with junk, reward {first.junk.reward:.3g}",
            fix,
            "fault" if is_certain else "warning",
        )

    def _listing(self, attempts: Sequence[_Attempt]) -> str:
        ids = [short(attempt.task.task.id) for attempt in attempts[:5]]
        more = ["..."] if len(attempts) > len(ids) else []
        return f"{len(attempts):,} of {len(self._attempts):,} tasks ({', '.join(ids + more)})"


def _is_scored(attempt: _Attempt) -> bool:
    return attempt.solved.reward is not None and attempt.junk.reward is not None


def _beats_junk(attempt: _Attempt) -> bool:
    reward = attempt.solved.reward
    return reward is not None and reward > (attempt.junk.reward or 0) + EQUAL


def _final_value(task: Task) -> str | None:
    found = _FINAL_VALUE.search(task.answer) if isinstance(task.answer, str) else None
    return found[1].strip() if found else None


def _final_value_after(prefix: str) -> Script:
    """Replies with the final value of a worked solution, and on other tasks as `solve` does."""

    async def script(turn: Turn) -> str | None:
        value = _final_value(turn.rollout.task)
        return prefix + value if value else await solve(turn)

    return script
