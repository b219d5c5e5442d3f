"""Checks that one seed gives one episode, whatever else runs before it or concurrently."""

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from grpohub.api.env import Env
from grpohub.rollout.turn import Turn
from grpohub.tools.check.findings import Finding, short
from grpohub.tools.check.scripted import JUNK, Script, ScriptRunner
from grpohub.types.episode import Episode
from grpohub.types.image_digests import by_content
from grpohub.types.seeds import derive
from grpohub.types.trajectory import SeededTask

NOISE = 0.02
"""The tolerance on rewards: a judge behind an endpoint varies this much between calls."""
_SHARED_STATE_FIX = "Keep an episode's state on self, and set it in reset."


def guess(turn: Turn) -> str:
    """Reply with a word of the prompt or a number up to its largest, to exercise hidden state."""
    prompt = " ".join(message.text for message in turn.messages[:2])
    largest = max(map(int, re.findall(r"[0-9]{1,6}", prompt)), default=9)
    words = re.findall(r"\w+", prompt) or [JUNK]
    choice, kind = divmod(derive(turn.rollout.task_number, turn.number), 3)
    # One reply in three is a word.
    return words[choice % len(words)] if kind == 0 else str(choice % (largest + 1))


def check_repeats(
    runner: ScriptRunner, tasks: Sequence[SeededTask], *scripts: Script
) -> Iterator[Finding]:
    def alone() -> list[Episode]:
        return [
            runner.run([task], script, scored=False)[0][0] for script in scripts for task in tasks
        ]

    env = runner.spec.env
    before = _shared_state(env)
    first = alone()
    between = _shared_state(env)
    second = alone()
    after = _shared_state(env)
    growing = [name for name in after if after[name] != between.get(name)]
    if change := _difference(first, second):
        if changed := growing or [name for name in after if after[name] != before.get(name)]:
            message = f"An episode depends on earlier ones, which change {', '.join(changed)}."
            yield Finding("shared-state", message, change, _SHARED_STATE_FIX)
        else:
            message = "The same task, seed and replies give another episode."
            fix = "Draw from self.np_random, not from random, numpy.random or the clock."
            yield Finding("not-repeatable", message, change, fix)
        return
    together = list(itertools.chain(*runner.run(tasks, *scripts, scored=False)))
    if change := _difference(first, together):
        message = "An episode changes when other instances run concurrently."
        yield Finding("shared-state", message, change, _SHARED_STATE_FIX)
    elif growing:
        message = "Every episode changes something that all instances share."
        yield Finding("shared-state", message, ", ".join(growing), _SHARED_STATE_FIX, "warning")


def check_scores_repeat(
    runner: ScriptRunner, tasks: Sequence[SeededTask], *scripts: Script
) -> Iterator[Finding]:
    def alone() -> list[Episode]:
        return [episode for task in tasks for (episode,) in runner.run([task], *scripts)]

    first = alone()
    together = itertools.chain(*zip(*runner.run(tasks, *scripts), strict=True))
    if not (beside := _reward_difference(first, together)):
        return
    if again := _reward_difference(first, alone()):
        fix = "Compute it from the episode alone, and seed any noise by the task and the reply."
        yield Finding("reward-not-repeatable", "The same episode gets another reward.", again, fix)
    else:
        message = "An episode's reward changes when other instances run concurrently."
        yield Finding("shared-state", message, beside, _SHARED_STATE_FIX)


def _reward_difference(first: Iterable[Episode], second: Iterable[Episode]) -> str | None:
    for one, other in zip(first, second, strict=True):
        if abs((one.reward or 0) - (other.reward or 0)) > NOISE:
            return f"task {short(one.task.id)}: {one.rewards}, and then {other.rewards}"
    return None


def _difference(first: Sequence[Episode], second: Sequence[Episode]) -> str | None:
    for one, other in zip(first, second, strict=True):
        parts = [
            [*(by_content(m["content"]) for m in e.messages), e.step_rewards, e.stop]
            for e in (one, other)
        ]
        for was, now in zip(*parts, strict=False):
            if was != now:
                return f"task {short(one.task.id)} gave {short(was)}, and then {short(now)}"
    return None


def _shared_state(env: Env) -> dict[str, int]:
    """A digest of the plain values on the environment's classes and in its module."""
    cls = type(env)
    owners = [*cls.__mro__[: cls.__mro__.index(Env)], inspect.getmodule(cls)]
    values = {name: value for owner in owners if owner for name, value in vars(owner).items()}
    return {
        name: hash(repr(value))
        for name, value in {**values, "shared": env.shared}.items()
        if isinstance(value, int | float | str | list | dict | set) and not name.startswith("__")
        if not isinstance(value, list | dict | set) or len(value) < 10_000
    }
