"""Reading the verdict from the text that a judge wrote."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from grpohub_rewards.judges.verdicts import (
    DECORATION,
    NoVerdict,
    Token,
    VerdictProbs,
    bare,
    from_top_tokens,
)

ALIGNED_CHARACTERS = 40

_LABEL = r"(?:final |overall )?(?:verdict|grade|score|rating|judge?ment)"
_SENTENCE_START = r"(?:^|(?<=[.!?] ))[ \t]*"
# "No doubt" and "No errors" are no No, and "1. The reply" opens a list.
_AFTER_OPENING = (
    r"[ \t]*(?:$|[,:;!\u2014]|[-\u2013] |(?<!\d)\.|\.$)|(?<=yes) (?!or |and no)"
    r"|(?<!\d) (?:it|its|the|this|that|they|there|i|not|since|as|is better|wins)\b| because\b"
)
_BOOLEANS = {"true": "yes", "false": "no"}


class _Mention(NamedTuple):
    word: str
    earlier: int
    """How often the answer has this word before it."""
    later: int


def from_reply(
    text: str, tokens: Sequence[Token], is_complete: bool, verdicts: Sequence[str]
) -> VerdictProbs:
    """The probabilities at the verdict's token, or certainty if that token cannot be told."""
    answer = text.rpartition("</think>")[2].strip()
    known = {verdict.casefold(): verdict for verdict in verdicts}
    mention = None if "<think>" in answer else _find_verdict(answer, is_complete, list(known))
    if mention is None:
        raise NoVerdict(f"its reply names none of the verdicts {list(verdicts)}: {text[:80]!r}")
    token = _token_of(mention, _answer_tokens(answer, tokens))
    if token is not None and (probs := from_top_tokens(token.top_tokens, verdicts)):
        return probs
    chosen = known.get(mention.word) or known[_BOOLEANS[mention.word]]
    return {verdict: float(verdict == chosen) for verdict in verdicts}


def _find_verdict(answer: str, is_complete: bool, words: list[str]) -> _Mention | None:
    """The forms are tried from the most explicit. The end of a cut-off reply means nothing."""
    text = DECORATION.sub("", answer).casefold().strip()
    choice = "|".join(map(re.escape, words))
    grades = [int(word) for word in words if word.isdecimal()]
    out_of = rf"(?: ?/ ?| out of ){max(grades)}\b" if grades else "(?!)"
    verdict = rf"(?:reply |image )?({choice})(?:{out_of})?"
    end = r"[.!]?\s*\Z"
    forms = []
    if re.match(r"(?:```\w*\s*)?\{", answer):
        value = "|".join([choice, *(k for k, word in _BOOLEANS.items() if word in words)])
        for keys in (_LABEL, "answer|result|decision|winner|choice|(?:is)?correct"):
            forms.append(rf"(?:^|,)\s*(?:{keys})\s*:\s*({value})(?:\.0)?\s*(?:,|$)")
    if is_complete:
        forms.append(rf"(?:\b{_LABEL}|{_SENTENCE_START}final answer)\s*:\s*{verdict}{end}")
    forms.append(rf"\A(?:(?:{_LABEL}|answer)\s*(?::|is)\s*)?{verdict}(?={_AFTER_OPENING})")
    if grades:
        forms.append(rf"(?<![\d.,/])\b({choice}){out_of}(?! (?:steps|points? are|criteria))")
    if is_complete:
        forms.append(rf"\b{_LABEL} is\s*{verdict}{end}")
        forms.append(rf"^[ \t]*(?:answer\s*:\s*)?{verdict}{end}")
    if is_complete and not grades:
        # Elsewhere, "the answer is yes" may be about the task and not about the reply.
        own_answer = r"(?:\Athe|\bmy|\b(?:so|thus|therefore),? the)(?: final)? answer is"
        forms.append(rf"(?:{own_answer}|{_SENTENCE_START}answer\s*:)\s*{verdict}{end}")
    for form in forms:
        if found := re.search(form, text, re.MULTILINE):
            word = re.compile(rf"\b{re.escape(found[1])}\b")
            earlier = word.findall(text[: found.start(1)])
            return _Mention(found[1], len(earlier), len(word.findall(text, found.end(1))))
    return None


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
    if candidates and not mention.earlier:
        return candidates[0]
    return None
