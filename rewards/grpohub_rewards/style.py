"""Rewards for how a reply is written, whatever it says."""

import regex
from pydantic import PositiveInt

import grpohub as gh
from grpohub_rewards.spelling import UNSPACED, composed

# A run without spaces is cut up, so that it cannot hide its repeats as one long word.
_UNIT = regex.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{1,12}}|\S")
_PIECE = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
_RULE = regex.compile(r"[-=_*|:+ ]{3,}")
LONGEST_RULE = 400
_MARKUP = regex.compile(r"```\w*|<\?xml[^<>]*>")
_AROUND = r"[\p{P}`]{0,3}"
_WORD = regex.compile(rf"{_AROUND}((?:[\p{{L}}\p{{M}}]{{1,24}}['\u2019/-]?){{1,4}}+){_AROUND}")
_NOTATION = regex.compile(
    r"[\d\p{P}\p{Sm}\p{Sc}]{1,2}|\S{0,4}\d[\d\p{P}\p{Sm}]{0,16}\p{L}{0,4}\p{P}?"
)
_UNSPEAKABLE = regex.compile(r"(.)\1{3}|(..)\2{3}|[b-df-hj-np-tv-xz]{7}|^[b-df-hj-np-tv-xz]{4,}$")


@gh.reward
def length(
    episode: gh.Episode, limit: PositiveInt | None = None, buffer: PositiveInt | None = None
) -> float:
    """0 for a short reply, falling to -1 over the last `buffer` tokens before `limit`.

    DAPO's soft overlong penalty (arXiv 2503.14476), on the episode's longest reply. `limit`
    defaults to `sampling.max_tokens`, and `buffer` to a fifth of it.
    """
    if not episode.turn_tokens:
        return 0.0
    if not (limit := limit or episode.token_limit):
        raise ValueError("the episode has no token limit; set the option `limit`")
    span = min(buffer or limit / 5, limit)
    return min(0.0, max(-1.0, (limit - span - max(episode.turn_tokens)) / span))


@gh.reward
def repetition(episode: gh.Episode, n: PositiveInt = 3) -> float:
    """Minus the share of runs of `n` words that came before, in the reasoning and the reply."""
    lines = f"{episode.reasoning}\n{episode.reply}".casefold().splitlines()
    return 0.0 - _repeated([unit for line in lines for unit in _units(line.strip())], n)


def _units(line: str) -> list[str]:
    """The line's words and signs. Markdown's rules and cell borders are layout, and not words."""
    if len(line) <= LONGEST_RULE and _RULE.fullmatch(line):
        return [line]
    is_table_row = "|" in line and "||" not in line and any(map(str.isalnum, line))
    return _UNIT.findall(line.replace("|", " ") if is_table_row else line)


@gh.reward
def legibility(episode: gh.Episode, before: str = "", empty: float | None = 0.0) -> float | None:
    """The share of the reasoning that is still words, from 0 to 1. No reasoning scores `empty`.

    The reasoning is the thinking block, with the reply up to the text `before`, if that is given.
    Without either, it is the reply. Words are told by their form, in any script, not by meaning.
    With `before`, the reply is the last one that has that text.
    """
    text = episode.reasoning or episode.reply
    if before:
        thinking, reply = _last_reply_with(before, episode)
        text = f"{thinking} {reply.partition(before)[0]}"
    if not (pieces := _PIECE.findall(composed(_MARKUP.sub(" ", text)).casefold())):
        return empty
    words = [piece for piece in pieces if _is_word(piece)]
    in_words = sum(map(len, words))
    notation = sum(len(p) for p in pieces if not _is_word(p) and _NOTATION.fullmatch(p))
    # Numbers and operators are legible among words, but not in place of them.
    share = (in_words + min(notation, in_words)) / sum(map(len, pieces))
    return share * (1 - _repeated(words, 4))


def _last_reply_with(text: str, episode: gh.Episode) -> tuple[str, str]:
    """Its thinking and its text. A closing "It is done." must not stand in for the reasoning."""
    if text not in episode.reply:
        replies = [message for message in episode.messages if message["role"] == "assistant"]
        # The prompt's own examples come before the policy's replies.
        for reply in replies[::-1][: len(episode.step_rewards)]:
            if text in reply["content"]:
                return reply.get("reasoning_content", ""), reply["content"]
    return episode.reasoning, episode.reply


def _is_word(piece: str) -> bool:
    match = _WORD.fullmatch(piece)
    return bool(match) and len(match[1]) <= 30 and not _UNSPEAKABLE.search(match[1])


def _repeated(units: list[str], n: int) -> float:
    runs = [tuple(units[start : start + n]) for start in range(len(units) - n + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
