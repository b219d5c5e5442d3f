"""Rewards that compare the reply with the task's answer."""

import difflib
import unicodedata

import grpohub as gh
from grpohub_rewards.tags import answer_in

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


def _texts(episode: gh.Episode, tag: str, ignore_case: bool) -> tuple[str | None, str]:
    if episode.task.answer is None:
        raise ValueError(f"task {episode.task.id!r} has no answer to compare the reply with")

    def normal(text: str) -> str:
        return unicodedata.normalize("NFC", text.casefold() if ignore_case else text)

    given = answer_in(episode.reply, tag)
    return None if given is None else normal(given), normal(str(episode.task.answer).strip())
