"""The reward for matching a regular expression."""

import regex

import grpohub as gh
from grpohub_rewards.tags import text_for

SECONDS = 1.0


@gh.reward
class Regex:
    """1 if `pattern` matches somewhere in the reply, or with `full` all of it, else 0.

    A reply that keeps the pattern busy for over a second scores 0.
    """

    def __init__(
        self, pattern: str, full: bool = False, tag: str = "", ignore_case: bool = False
    ) -> None:
        self._pattern = pattern
        try:
            compiled = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
        except regex.error as error:
            raise gh.UsageError(f"the pattern {pattern!r} is not valid: {error}.") from error
        self._match = compiled.fullmatch if full else compiled.search
        self._tag = tag

    def __call__(self, episode: gh.Episode) -> float:
        given = text_for(episode, self._tag, self._pattern)
        try:
            return float(given is not None and bool(self._match(given, timeout=SECONDS)))
        except (TimeoutError, MemoryError):
            return 0.0
