"""What a behaviour is, and those that need no search: endings, tools and a user's pattern."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import regex

from grpohub.errors import UsageError
from grpohub.tools.why.rollouts import BOUNDARY, Rollout
from grpohub.tools.why.table import Flags

Kind = Literal["ending", "tool", "length", "style", "phrase", "metric"]
MAX_NAMES = 50
"""At most this many tools are examined, and as many metrics."""
REGEX_SECONDS = 1.0
LONG = "is long, with at least {}"
SHORT = "is short, with at most {}"
"""The wordings of a length, which are also its families."""

_ENDINGS = {
    "truncated": "is truncated by the environment",
    "max_turns": "runs out of turns",
    "max_context": "fills the context",
    "timeout": "runs out of time",
    "error": "ends in an error",
}


@dataclass(frozen=True)
class Behaviour:
    name: str
    """It completes the sentence "The episode ..."."""
    kind: Kind
    is_shown: Callable[[Rollout], bool]
    family: frozenset[str] = frozenset()
    """The wording of a quantity, or the words of a phrase."""
    can_fall: bool = True
    """False if its opposite is a behaviour too, which then rises."""
    find: Callable[[Rollout], int] = lambda rollout: 0
    """Where in an episode's text it is best seen."""

    @property
    def is_length(self) -> bool:
        return LONG in self.family or SHORT in self.family

    def is_related(self, other: "Behaviour") -> bool:
        """Whether they differ only by a threshold or a unit, or one phrase holds the other."""
        shared = self.family & other.family
        return bool(shared) and shared in (self.family, other.family)


def matching(pattern: str) -> Behaviour:
    """The behaviour of writing a text in which the user's regular expression finds a match."""
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--text {quoted(pattern)} is no regular expression: {error}.") from error

    def find(rollout: Rollout) -> int:
        offset = 1
        for text in rollout.texts:
            try:
                found = compiled.search(text, timeout=REGEX_SECONDS)
            except TimeoutError:
                raise UsageError(
                    f"--text {quoted(pattern)} took over {REGEX_SECONDS:g} s on an episode of step "
                    f"{rollout.step}; simplify it."
                ) from None
            if found:
                return offset + found.start()
            offset += len(text) + 1
        return 0

    return Behaviour(f"matches {pattern}", "phrase", lambda rollout: bool(find(rollout)), find=find)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def events(sample: Sequence[Rollout]) -> Iterator[tuple[Behaviour, Flags]]:
    """Each way of ending and each tool, with the episodes of the sample that show it."""
    for behaviour in _events(sample):
        yield behaviour, np.array([behaviour.is_shown(rollout) for rollout in sample])


def _events(sample: Sequence[Rollout]) -> Iterator[Behaviour]:
    cut_off = "is long, and cut off at the token limit"
    yield Behaviour(cut_off, "ending", lambda r: r.cut_off, frozenset([LONG]), find=at_end)
    yield Behaviour("is unscored", "ending", lambda r: r.reward is None)
    yield Behaviour("writes nothing", "ending", lambda r: not any(map(str.strip, r.texts)))
    for stop, name in _ENDINGS.items():
        yield Behaviour(name, "ending", partial(_stops_with, stop), find=at_end)
    for tool in commonest([name for rollout in sample for name in rollout.tools]):
        name = f"calls the tool {quoted(tool)}"
        yield Behaviour(name, "tool", partial(_calls, tool), find=partial(_find_call, tool))


def at_end(rollout: Rollout) -> int:
    return len(rollout.text)


def _find_call(tool: str, rollout: Rollout) -> int:
    return rollout.text.find(f"{BOUNDARY}{tool}(") + 1


def _stops_with(stop: str, rollout: Rollout) -> bool:
    return rollout.stop == stop


def _calls(tool: str, rollout: Rollout) -> bool:
    return tool in rollout.tools


def commonest(names: list[str]) -> list[str]:
    return [name for name, _ in Counter(names).most_common(MAX_NAMES)]
