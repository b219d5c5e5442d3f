"""Rewards that compare the reply with the task's answer."""

import difflib
import re
import unicodedata

import grpohub as gh
from grpohub_rewards.spelling import composed
from grpohub_rewards.tags import answer_in, expected_of

# difflib is quadratic. A reply this many times the answer's length could score 0.04 at most.
LONGEST_REPLY = 50


@gh.reward
def similarity(episode: gh.Episode, tag: str = "", ignore_case: bool = False) -> float:
    """How alike the reply and the task's answer are, from 0 to 1 (difflib's ratio).

    With `tag`, only the text inside that tag counts, and a reply without it scores 0.
    """
    given, expected = _texts(episode, tag, ignore_case)
    if given is None or len(given) > LONGEST_REPLY * len(expected):
        return 0.0
    return difflib.SequenceMatcher(None, given, expected, autojunk=False).ratio()


@gh.reward
def exact_match(episode: gh.Episode, tag: str = "", ignore_case: bool = False) -> float:
    """1 if the reply is the task's answer, apart from white space around it, else 0.

    With `tag`, only the text inside that tag counts, and a reply without it scores 0.
    """
    given, expected = _texts(episode, tag, ignore_case)
    return float(given == expected)


@gh.reward
def contains(
    episode: gh.Episode,
    text: str = "",
    tag: str = "",
    ignore_case: bool = False,
    whole_words: bool = True,
) -> float:
    """1 if the reply holds `text`, or else the task's answer, and 0 if not.

    With `whole_words`, 12 is not in 123, -12 or 12.5. A reply that lists many answers scores too.
    """
    given, expected = _texts(episode, tag, ignore_case, text)
    if not expected:
        raise ValueError(f"task {episode.task.id!r} has an empty answer, which every reply holds")
    pattern = re.escape(expected)
    if whole_words:
        pattern = (
            _edge(expected[0], r"(?<![^\W_])", r"(?<!\d[.,/])(?<!(?<![\w)])[-.\u2212])") + pattern
        )
        pattern += _edge(expected[-1], r"(?![^\W_])", r"(?![.,/]\d)")
    return float(given is not None and bool(re.search(pattern, given)))


def _edge(character: str, of_word: str, of_number: str) -> str:
    # Chinese and Japanese put no spaces between words.
    spaced = character.isalnum() and unicodedata.east_asian_width(character) != "W"
    word_boundary = of_word if spaced else ""
    number_boundary = of_number if character.isdecimal() else ""
    return word_boundary + number_boundary


def _texts(
    episode: gh.Episode, tag: str, ignore_case: bool, expected: str = ""
) -> tuple[str | None, str]:
    def normal(text: str) -> str:
        return composed(text.casefold() if ignore_case else text)

    given = answer_in(episode.reply, tag)
    return None if given is None else normal(given), normal(expected or expected_of(episode))
