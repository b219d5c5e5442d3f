"""Rewards that compare the reply's text with the task's answer."""

import difflib

import regex

import grpohub as gh
from grpohub_rewards.answers import accepted_answers, final_answer
from grpohub_rewards.spelling import UNSPACED, normalised
from grpohub_rewards.tags import text_for

# difflib is quadratic. A reply this many times the answer's length could score 0.04 at most.
LONGEST_REPLY = 50

# Korean has spaces, but joins its particles to the word before them.
_WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}\p{{Hangul}}ー]]"
_IS_WORD_CHARACTER = regex.compile(_WORD_CHARACTER, regex.V1)
_NOT_AFTER_OPERAND = rf"(?<!{_WORD_CHARACTER}|\))"


@gh.reward
def similarity(
    episode: gh.Episode, tag: str = "", ignore_case: bool = False, any_of: bool | None = None
) -> float:
    """How alike the reply and the task's answer are, from 0 to 1 (difflib's ratio).

    With `tag`, only the text inside that tag counts, and a reply without it scores 0.
    """
    answers = _answers(episode, any_of, ignore_case)
    given = _reply(episode, tag, ignore_case)
    ratios = (
        difflib.SequenceMatcher(None, given, answer, autojunk=False).ratio()
        for answer in answers
        if given is not None and len(given) <= LONGEST_REPLY * len(answer)
    )
    return max(ratios, default=0.0)


@gh.reward
def exact_match(
    episode: gh.Episode, tag: str = "", ignore_case: bool = False, any_of: bool | None = None
) -> float:
    """1 if the reply is the task's answer, apart from white space around it, else 0.

    With `tag`, only the text inside that tag counts, and a reply without it scores 0.
    """
    return float(_reply(episode, tag, ignore_case) in _answers(episode, any_of, ignore_case))


@gh.reward
def contains(
    episode: gh.Episode,
    text: str = "",
    tag: str = "",
    ignore_case: bool = False,
    whole_words: bool = True,
    any_of: bool | None = None,
) -> float:
    """1 if the reply holds `text`, or else the task's answer, and 0 if not.

    With `whole_words`, 12 is not in 123, -12 or 12.5. A reply that lists many answers scores too.
    """
    answers = [normalised(text, ignore_case)] if text else _answers(episode, any_of, ignore_case)
    if not all(answers):
        raise ValueError(f"task {episode.task.id!r} has an empty answer, which every reply holds")
    given = _reply(episode, tag, ignore_case, text)
    if given is None:
        return 0.0
    if not whole_words:
        return float(any(answer in given for answer in answers))
    return float(any(regex.search(_as_whole_words(answer), given, regex.V1) for answer in answers))


def _as_whole_words(answer: str) -> str:
    before = ""
    after = ""
    if _IS_WORD_CHARACTER.match(answer[0]):
        before += f"(?<!{_WORD_CHARACTER})"
    if answer[0].isdecimal():
        before += rf"(?<!\d[.,/])(?<!{_NOT_AFTER_OPERAND}-)(?<!(?<![\w)])\.)"
    if regex.match(r"-\d", answer):
        before += _NOT_AFTER_OPERAND
    if _IS_WORD_CHARACTER.match(answer[-1]):
        after += f"(?!{_WORD_CHARACTER})"
    if answer[-1].isdecimal():
        after += r"(?![.,/]\d)"
    return before + regex.escape(answer) + after


def _answers(episode: gh.Episode, any_of: bool | None, ignore_case: bool) -> list[str]:
    """A worked solution counts both whole and by its final answer."""
    answers = accepted_answers(episode, any_of)
    with_finals = dict.fromkeys([*answers, *filter(None, map(final_answer, answers))])
    return [normalised(answer, ignore_case) for answer in with_finals]


def _reply(episode: gh.Episode, tag: str, ignore_case: bool, sought: str = "") -> str | None:
    given = text_for(episode, tag, sought)
    return None if given is None else normalised(given, ignore_case)
