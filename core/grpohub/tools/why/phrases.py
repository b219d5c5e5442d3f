"""The words and phrases whose rates differ most between the stages of a run."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from grpohub.tools.why.behaviours import Behaviour, quoted
from grpohub.tools.why.moves import window_edges
from grpohub.tools.why.rollouts import BOUNDARY, Rollout
from grpohub.tools.why.table import Flags, Floats, Integers, Table

MAX_TOKENS = 3
"""The length of the phrases that are counted. A finding's phrase may then be extended."""
MAX_EXTENDED_TOKENS = 12
MIN_EPISODES = 5
MAX_PHRASES = 600
ALWAYS = 0.98
"""A phrase is extended by a token that is beside it in this share of its episodes."""

# Scripts that have no spaces between words are read a character at a time.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_TOKEN = regex.compile(rf"{_LETTER}+|\S|\n")
_IS_WORD = regex.compile(_LETTER).match
_VERBS = {
    (False, False): "writes",
    (True, False): "starts with",
    (False, True): "ends with",
    (True, True): "writes just",
}
"""By whether a phrase is at a text's start, and at its end."""

Phrase = tuple[str, ...]


def count_tokens(rollout: Rollout) -> int:
    return len(_TOKEN.findall(rollout.text))


class Phrases:
    """The phrases of a sample. A token here is a word, a symbol or a line break."""

    def __init__(self, sample: Sequence[Rollout], table: Table) -> None:
        self._sample = sample
        self._table = table
        numbers = {BOUNDARY: 0}
        by_episode = [
            np.array([numbers.setdefault(t, len(numbers)) for t in _TOKEN.findall(r.lowered)])
            for r in sample
        ]
        self._vocabulary = list(numbers)
        self._tokens = np.concatenate(by_episode)
        self._episodes = np.repeat(np.arange(len(sample)), [len(ids) for ids in by_episode])
        self.count = 0
        """How many phrases `candidates` has chosen from."""
        self._phrases: dict[Behaviour, Phrase] = {}

    def candidates(self) -> Iterator[tuple[Behaviour, Flags]]:
        """The phrases that changed most, each with the episodes that have it."""
        for length in range(1, MAX_TOKENS + 1):
            starts = self._starts(length)
            codes = np.zeros(len(starts), np.int64)
            for offset in range(length):
                codes = codes * len(self._vocabulary) + self._tokens[starts + offset]
            _, firsts, phrases = np.unique(codes, return_index=True, return_inverse=True)
            pairs = np.unique_counts(phrases * len(self._sample) + self._episodes[starts]).values
            phrases, episodes = np.divmod(pairs, len(self._sample))
            is_common = np.bincount(phrases)[phrases] >= MIN_EPISODES
            common, phrases = np.unique(phrases[is_common], return_inverse=True)
            episodes = episodes[is_common]
            self.count += len(common)
            scores = self._variance_ratios(phrases, episodes, len(common))
            for index in np.argsort(-scores, kind="stable")[: MAX_PHRASES // MAX_TOKENS]:
                shown = np.zeros(len(self._sample), bool)
                shown[episodes[slice(*np.searchsorted(phrases, [index, index + 1]))]] = True
                yield self._behaviour(starts[firsts[common[index]]], length), shown

    def extended(self, behaviour: Behaviour) -> Behaviour:
        """The longest phrase that nearly always comes with this one, or the behaviour itself."""
        if (phrase := self._phrases.get(behaviour)) is None:
            return behaviour
        starts = self._starts(len(phrase))
        for offset, token in enumerate(phrase):
            starts = starts[self._tokens[starts + offset] == self._vocabulary.index(token)]
        needed = ALWAYS * len(set(self._episodes[starts]))
        for is_after in (True, False):
            while len(phrase) < MAX_EXTENDED_TOKENS and phrase[-1 if is_after else 0] != BOUNDARY:
                beside = self._tokens[starts + (len(phrase) if is_after else -1)]
                pairs = dict.fromkeys(zip(beside, self._episodes[starts], strict=True))
                ((number, count),) = Counter(token for token, _ in pairs).most_common(1)
                if count < needed:
                    break
                starts = starts[beside == number] - (0 if is_after else 1)
                token = self._vocabulary[number]
                phrase = (*phrase, token) if is_after else (token, *phrase)
        return self._behaviour(starts[0], len(phrase))

    def _behaviour(self, start: int, length: int) -> Behaviour:
        """That of writing the phrase at this place, which gives its name its spelling."""
        phrase = tuple(self._vocabulary[n] for n in self._tokens[start : start + length])
        episode = self._episodes[start]
        example = self._sample[episode]
        first = start - np.searchsorted(self._episodes, episode)
        tokens = list(itertools.islice(_TOKEN.finditer(example.lowered), first, first + length))
        # Lowering a few letters changes a text's length.
        text = example.text if len(example.text) == len(example.lowered) else example.lowered
        words = text[tokens[0].start() : tokens[-1].end()].strip(f"{BOUNDARY} ")
        verb = _VERBS[phrase[0] == BOUNDARY, phrase[-1] == BOUNDARY]
        find = functools.partial(_find, phrase)
        name = f"{verb} {quoted(words)}"
        behaviour = Behaviour(name, "phrase", lambda r: find(r) > 0, frozenset(phrase), find=find)
        self._phrases[behaviour] = phrase
        return behaviour

    def _starts(self, length: int) -> Integers:
        """Where the phrases of this length begin. A boundary can only be at an end of one."""
        count = max(len(self._tokens) - length + 1, 0)
        inside = [self._tokens[offset : offset + count] != 0 for offset in range(length)]
        is_phrase = np.any(inside, axis=0)
        for is_token in inside[1:-1]:
            is_phrase &= is_token
        return np.flatnonzero(is_phrase)

    def _variance_ratios(self, phrases: Integers, episodes: Integers, count: int) -> Floats:
        """For each phrase, how its rate varies between windows of steps over how it does in them.

        Groups are the unit, so a word of one task gets no credit for the task's many episodes.
        """
        table = self._table
        edges = window_edges(len(table.steps))
        windows = np.searchsorted(edges, table.group_times, side="right") - 1
        window_count = len(edges) - 1
        group_count = len(table.group_sizes)
        pairs, hits = np.unique_counts(phrases * group_count + table.groups[episodes])
        phrases, groups = np.divmod(pairs, group_count)
        cells = phrases * window_count + windows[groups]
        by_window = np.bincount(cells, hits, count * window_count).reshape(count, window_count)
        of_groups = np.bincount(phrases, hits**2 / table.group_sizes[groups], count)
        of_windows = (by_window**2 / np.bincount(windows, table.group_sizes)).sum(axis=1)
        of_all = by_window.sum(axis=1) ** 2 / len(table.groups)
        return (of_windows - of_all) / (of_groups - of_windows + 1)


@functools.lru_cache(maxsize=1024)
def _compiled(phrase: Phrase) -> regex.Pattern[str]:
    return regex.compile(r"[^\S\n]*".join(map(_pattern, phrase)))


def _pattern(token: str) -> str:
    literal = regex.escape(token)
    # With the word first and the look behind after it, a search can skip ahead to the word.
    return f"{literal}(?<!{_LETTER}{literal})(?!{_LETTER})" if _IS_WORD(token) else literal


def _find(phrase: Phrase, rollout: Rollout) -> int:
    found = _compiled(phrase).search(rollout.lowered)
    return found.end() if found else 0
