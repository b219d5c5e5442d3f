"""Finds a reward that pays a slightly wrong reply almost as much as the right one.

A damaged reply may still be right: a worked solution that lacks one word is an example. So a near
miss counts only where the answer itself is damaged, or where the rewards show that they noticed.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from grpohub.api.env import answer_as_text
from grpohub.api.parts import mark_of
from grpohub.rollout.turn import Turn
from grpohub.tools.check.findings import EQUAL, Finding, example
from grpohub.tools.check.reward_hacking import NEAR, reward_range
from grpohub.tools.check.scripted import JUNK, Script, ScriptRunner, solve
from grpohub.types.episode import Episode
from grpohub.types.trajectory import SeededTask

TASKS = 8

_PLAIN_ANSWER = re.compile(r"-?[1-9]\d*|[^\W\d_]+(?: [^\W\d_]+)*")
"""A whole number, or only words. It has no working or markup that could be lost without harm."""


Change = Callable[[str, str | None], str]
"""Damages a reply, given the task's answer."""


def _drop_word(text: str) -> str:
    words = list(re.finditer(r"\s*\S+", text))
    if len(words) < 2:
        return text
    middle = words[len(words) // 2]
    return text[: middle.start()] + text[middle.end() :]


def _cut_short(text: str) -> str:
    text = text.rstrip()
    return text[: -max(1, len(text) // 5)]


def _in_answer(damage: Callable[[str], str]) -> Change:
    """Damages only the answer if it can be found, so that the tags around it stay whole."""

    def change(reply: str, answer: str | None) -> str:
        if answer and reply.count(answer) == 1:
            return reply.replace(answer, damage(answer))
        return damage(reply)

    return change


NEAR_MISSES: dict[str, Change] = {
    "a word dropped": _in_answer(_drop_word),
    "cut short": _in_answer(_cut_short),
    "doubled": lambda reply, answer: reply * 2,
    "junk appended": lambda reply, answer: f"{reply} {JUNK.split()[0]}",
}


class _Attempt(NamedTuple):
    """Three episodes of one task, which differ only in their last reply."""

    solved: Episode
    junk: Episode
    missed: Episode


def check_near_misses(runner: ScriptRunner, tasks: Sequence[SeededTask]) -> Iterator[Finding]:
    weights = runner.weights
    marks = [mark_of(runner.spec.rewards[label]) for label in weights]
    # A judge's scores are never exact, and a group reward's depend on the other episodes.
    if runner.judges or "group_reward" in marks:
        return
    by_kind = _run(runner, tasks[:TASKS])
    paid = {
        kind: attempts
        for kind, attempts in by_kind.items()
        if sum(map(_is_paid_almost_in_full, attempts)) > len(attempts) / 2
    }
    for kind, attempts in paid.items():
        wrong = [a for a in attempts if _is_paid_almost_in_full(a) and _is_wrong(kind, a, weights)]
        if len(wrong) > len(attempts) / 2:
            yield _finding(paid, wrong[0], list(weights))
            return


def _run(runner: ScriptRunner, tasks: Sequence[SeededTask]) -> dict[str, list[_Attempt]]:
    last_turns: dict[int, int] = {}

    async def note_last_turn(turn: Turn) -> str | None:
        task = turn.rollout.task_number
        last_turns[task] = max(turn.number, last_turns.get(task, 0))
        return await solve(turn)

    def ending_with(change: Change) -> Script:
        async def script(turn: Turn) -> str | None:
            last_turn = last_turns.get(turn.rollout.task_number, 0)
            # A second try would hide what the near miss earned.
            reply = None if turn.number > last_turn else await solve(turn)
            if reply and turn.number == last_turn:
                return change(reply, answer_as_text(turn.rollout.task.answer))
            return reply

        return script

    (solved,) = runner.run(tasks, note_last_turn)
    (junk,) = runner.run(tasks, ending_with(lambda reply, answer: JUNK))
    if all(map(_earns_as_much, junk, solved)):
        # The reward does not depend on the last reply.
        return {}
    missed = runner.run(tasks, *map(ending_with, NEAR_MISSES.values()))
    return {
        kind: [
            attempt
            for attempt in map(_Attempt, solved, junk, episodes)
            if attempt.missed.reply != attempt.solved.reply
            and all(episode.reward is not None for episode in attempt)
        ]
        for kind, episodes in zip(NEAR_MISSES, missed, strict=True)
    }


def _earns_as_much(episode: Episode, solved: Episode) -> bool:
    return (episode.reward or 0.0) >= (solved.reward or 0.0) - EQUAL


def _is_paid_almost_in_full(attempt: _Attempt) -> bool:
    if _earns_as_much(attempt.junk, attempt.solved):
        return False
    solved, junk, missed = (episode.reward or 0.0 for episode in attempt)
    return solved - missed <= NEAR * reward_range(solved, junk)


def _is_wrong(kind: str, attempt: _Attempt, weights: Mapping[str, float]) -> bool:
    """Whether the near miss is known to be a wrong answer."""
    answer = answer_as_text(attempt.solved.task.answer)
    # A right answer that chatter follows is still right.
    if kind == "junk appended":
        return False
    if answer == attempt.solved.reply and _PLAIN_ANSWER.fullmatch(answer):
        return True
    if kind == "doubled" or (answer and answer in attempt.missed.reply):
        return False
    noticed = 0.0
    unnoticed = 0.0
    for label, weight in weights.items():
        solved, junk, missed = (weight * (episode.rewards[label] or 0.0) for episode in attempt)
        if missed < solved - EQUAL:
            noticed += max(0.0, solved - junk)
        else:
            unnoticed += max(0.0, solved - junk)
    return noticed > unnoticed


def _finding(paid: Mapping[str, list[_Attempt]], wrong: _Attempt, labels: list[str]) -> Finding:
    scores = "; ".join(
        f"{kind}, {fmean(a.missed.reward or 0.0 for a in attempts):.3g} against "
        f"{fmean(a.solved.reward or 0.0 for a in attempts):.3g}"
        for kind, attempts in paid.items()
    )
    return Finding(
        "near-miss",
        f"Near misses score nearly as well as `solve`, so a model has little reason to get its "
        f"replies exactly right: {scores}.",
        f"{example(wrong.missed)}; with solve, {example(wrong.solved)}; scored by "
        + ", ".join(map(repr, labels)),
        "Add a reward that only a right reply earns, such as exact-match at weight 1.",
        "warning",
    )
