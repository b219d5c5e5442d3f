"""Checks that one seed gives one episode, whatever else is played before or beside it."""

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from grpohub.api.env import Env
from grpohub.api.values import Episode
from grpohub.checking.bench import JUNK, Bench, Script
from grpohub.checking.findings import Finding, short
from grpohub.rollout.episode import Rollout
from grpohub.rollout.seeds import derive
from grpohub.rollout.tasks import SeededTask

NOISE = 0.02
"""A judge behind an endpoint differs by about so much from call to call."""
_OWN_STATE = "Keep an episode's state on self, and set it in reset."


def guess(rollout: Rollout) -> str:
    """A word of the prompt, or a number up to its largest: enough to bring hidden state out."""
    prompt = " ".join(message["content"] for message in rollout.messages[:2])
    largest = max(map(int, re.findall(r"[0-9]{1,6}", prompt)), default=9)
    dice = derive(rollout.task_number, len(rollout.replies))
    words = re.findall(r"\w+", prompt) or [JUNK]
    return words[dice // 3 % len(words)] if dice % 3 == 0 else str(dice // 3 % (largest + 1))


def check_repeats(bench: Bench, draws: Sequence[SeededTask], *scripts: Script) -> Iterator[Finding]:
    def alone() -> list[Episode]:
        return [bench.run([d], script, scored=False)[0][0] for script in scripts for d in draws]

    env, before = bench.plan.env, _common_state(bench.plan.env)
    first, between = alone(), _common_state(env)
    second, after = alone(), _common_state(env)
    growing = [name for name in after if after[name] != between.get(name)]
    if change := _difference(first, second):
        if changed := growing or [name for name in after if after[name] != before.get(name)]:
            message = f"An episode depends on earlier ones, which change {', '.join(changed)}."
            yield Finding("shared-state", message, change, _OWN_STATE)
        else:
            message = "The same task, seed and replies give another episode."
            fix = "Draw from self.np_random, not from random, numpy.random or the clock."
            yield Finding("not-repeatable", message, change, fix)
        return
    together = list(itertools.chain(*bench.run(draws, *scripts, scored=False)))
    if change := _difference(first, together):
        message = "An episode changes when other instances play beside it."
        yield Finding("shared-state", message, change, _OWN_STATE)
    elif growing:
        message = "Every episode changes something that all instances share."
        yield Finding("shared-state", message, ", ".join(growing), _OWN_STATE, "warning")


def check_scores_repeat(
    bench: Bench, draws: Sequence[SeededTask], *scripts: Script
) -> Iterator[Finding]:
    def alone() -> list[Episode]:
        return [episode for draw in draws for (episode,) in bench.run([draw], *scripts)]

    first, together = alone(), itertools.chain(*zip(*bench.run(draws, *scripts), strict=True))
    if not (beside := _other_score(first, together)):
        return
    if again := _other_score(first, alone()):
        fix = "Compute it from the episode alone, and seed any noise by the task and the reply."
        yield Finding("reward-not-repeatable", "The same episode gets another reward.", again, fix)
    else:
        message = "An episode's reward changes when other instances play beside it."
        yield Finding("shared-state", message, beside, _OWN_STATE)


def _other_score(these: Iterable[Episode], those: Iterable[Episode]) -> str | None:
    for one, other in zip(these, those, strict=True):
        if abs((one.reward or 0) - (other.reward or 0)) > NOISE:
            return f"task {short(one.task.id)}: {one.rewards}, and then {other.rewards}"
    return None


def _difference(these: Sequence[Episode], those: Sequence[Episode]) -> str | None:
    for one, other in zip(these, those, strict=True):
        parts = [
            [*(m["content"] for m in e.messages), e.step_rewards, e.stop] for e in (one, other)
        ]
        for was, now in zip(*parts, strict=False):
            if was != now:
                return f"task {short(one.task.id)} gave {short(was)}, and then {short(now)}"
    return None


def _common_state(env: Env) -> dict[str, int]:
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
