"""The form in which a judge is asked to write its verdict, and reading it from the answer."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from grpohub_rewards.judges.verdicts import (
    DECORATION,
    NoVerdict,
    OffTopic,
    Prompt,
    Token,
    VerdictProbs,
    bare,
    from_top_tokens,
)

ALIGNED_CHARACTERS = 40

CODE_LETTERS = "GHJKLMPQRSTVWXYZ"

_LABEL = r"(?:(?:final |overall )?(?:verdict|grade|score|rating|judge?ment|answer)|overall)"
# Elsewhere, "the answer is yes" may be about the task and not about the reply.
_OWN_VERDICT = r"(?:verdict|grade|score|rating|(?:my|(?:so|thus|therefore),? the) answer)"
_JSON_KEYS = (
    "verdict|grade|score|rating|judge?ment",
    "answer|result|decision|winner|choice|(?:is)?correct",
)
_JUDGED = re.compile(r"^<((?:reply|trajectory)\w*|shared_start)>$(.*?)^</\1>", re.M | re.DOTALL)
_SENTENCE_START = r"(?:^|(?<=[.!?] ))[ \t]*"
# "No doubt" and "No errors" are no No, and "1. The reply" opens a list.
_AFTER_OPENING = (
    r"[ \t]*(?:$|[,:;!\u2014]|[-\u2013] |(?<!\d)\.|\.$)|(?<=yes) (?!or |and no)"
    r"|(?<!\d) (?:it|its|the|this|that|they|there|i|not|since|as|is better|wins)\b| because\b"
)
# "3.5", "4/10" and "Yes or No" are no verdicts.
_NOTHING_MORE = r"(?!\w|[.,-]\d| ?/| or | out of )"
_BOOLEANS = {"true": "yes", "false": "no"}


class _Mention(NamedTuple):
    word: str
    earlier: int
    """How often the answer has this word before it."""
    later: int


def verdict_label(prompt: Prompt) -> str:
    """A label with a code that no reply can hold, because it is a hash of the prompt and reply."""
    digest = hashlib.sha256(ascii(prompt).encode()).digest()
    return "Verdict " + "".join(CODE_LETTERS[byte % len(CODE_LETTERS)] for byte in digest[:8])


def request_for_form(label: str) -> str:
    return f'You may reason first. End with a line that has only "{label}:" and that answer.'


def from_reply(
    text: str, tokens: Sequence[Token], verdicts: Sequence[str], prompt: Prompt
) -> VerdictProbs:
    """The probabilities at the verdict's token, or certainty if that token cannot be told."""
    answer = text.rpartition("</think>")[2].strip()
    known = {verdict.casefold(): verdict for verdict in verdicts}
    mention = None if "<think>" in answer else _find_verdict(answer, list(known), prompt)
    if mention is None:
        if answer and not _named(plain(answer), list(known)):
            raise OffTopic(f"its reply names none of the verdicts {list(verdicts)}: {text[:80]!r}")
        raise NoVerdict(f"its reply gives no clear verdict of {list(verdicts)}: {text[-80:]!r}")
    token = _token_of(mention, _answer_tokens(answer, tokens))
    if token is not None and (probs := from_top_tokens(token.top_tokens, verdicts)):
        return probs
    chosen = known.get(mention.word) or known[_BOOLEANS[mention.word]]
    return {verdict: float(verdict == chosen) for verdict in verdicts}


def _find_verdict(answer: str, words: list[str], prompt: Prompt) -> _Mention | None:
    text = plain(answer)
    label = verdict_label(prompt).casefold()
    labelled = list(re.finditer(rf"{label}\s*:?\s*{_verdict(words)}{_NOTHING_MORE}", text))
    found = labelled[-1] if labelled else _in_another_form(answer, words, prompt)
    if found is None:
        return None
    word = re.compile(rf"\b{re.escape(found[1])}\b")
    earlier = word.findall(text[: found.start(1)])
    return _Mention(found[1], len(earlier), len(word.findall(text, found.end(1))))


def _in_another_form(answer: str, words: list[str], prompt: Prompt) -> re.Match[str] | None:
    """The verdict of a judge that left the label out, if its answer has only one reading."""
    text = plain(answer)
    verdict = _verdict(words)
    if re.match(r"(?:```\w*\s*)?\{", answer):
        value = "|".join([*map(re.escape, words), *(k for k, w in _BOOLEANS.items() if w in words)])
        for keys in _JSON_KEYS:
            field = rf"(?:^|,)\s*(?:final ?|overall ?)?(?:{keys})\s*:\s*({value})(?:\.0)?\s*(?:,|$)"
            if fields := list(re.finditer(field, text, re.M)):
                return fields[0] if len({found[1] for found in fields}) == 1 else None
    opening = re.match(rf"(?:{_LABEL}\s*(?::|is)\s*)?{verdict}(?={_AFTER_OPENING})", text, re.M)
    if opening and _named(text, words) == {opening[1]}:
        return opening
    lead = rf"^[ \t]*|{_SENTENCE_START}{_LABEL}\s*:\s*|\b{_OWN_VERDICT} is\s*"
    closing = re.search(rf"(?:{lead}){verdict}[.!]?\Z", text, re.M)
    if closing is None and len(_named(text, words)) == 1:
        closing = re.search(rf"(?<![\d.,/])\b(?=\d+{_out_of(words)}){verdict}[.!]?\Z", text)
    return None if closing is None or _may_be_quoted(closing[0], prompt) else closing


def judged_text(prompt: Prompt) -> str:
    """The replies and trajectories in the prompt."""
    text = "".join(part for part in prompt if isinstance(part, str))
    return "\n".join(found[2] for found in _JUDGED.finditer(text))


def _may_be_quoted(statement: str, prompt: Prompt) -> bool:
    """Whether an episode that is being judged has this statement of a verdict too."""
    replies = plain(judged_text(prompt))
    statement = statement.strip(" \t.!")
    if statement.isalnum():
        return statement in (line.strip(" \t.!") for line in replies.splitlines())
    return statement in replies


def plain(text: str) -> str:
    return DECORATION.sub("", text).casefold().strip()


def _verdict(words: list[str]) -> str:
    """A pattern whose one group is the verdict."""
    return rf"(?:reply ?|image )?({'|'.join(map(re.escape, words))})(?:{_out_of(words)})?"


def _out_of(words: list[str]) -> str:
    grades = [int(word) for word in words if word.isdecimal()]
    return rf"(?: ?/ ?| out of ){max(grades)}\b" if grades else "(?!)"


def _named(text: str, words: list[str]) -> set[str]:
    """The verdicts that stand anywhere in the text. An "a" before a word is the article."""
    return set(re.findall(rf"\b(?!(?<!reply )(?<!image )(?<!^)a \w){_verdict(words)}\b", text))


def _answer_tokens(answer: str, tokens: Sequence[Token]) -> Sequence[Token]:
    """Behind a reasoning parser, the tokens also hold the thinking that the text leaves out."""
    written = "".join(token.text for token in tokens)
    start = written.rfind(answer)
    if start < 0:
        start = written.rfind(answer[:ALIGNED_CHARACTERS])
    if start < 0:
        return tokens if len(written) <= len(answer) else ()
    end = 0
    for index, token in enumerate(tokens):
        end += len(token.text)
        if end > start:
            return tokens[index:]
    return ()


def _token_of(mention: _Mention, tokens: Sequence[Token]) -> Token | None:
    candidates = [token for token in tokens if bare(token.text) == mention.word]
    if len(candidates) == mention.earlier + 1 + mention.later:
        return candidates[mention.earlier]
    if candidates and not mention.later:
        return candidates[-1]
    if candidates and not mention.earlier:
        return candidates[0]
    return None
