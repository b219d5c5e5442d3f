"""The answers that a task accepts, and the final answer of a worked solution."""

import functools
import logging
import re

import grpohub as gh

log = logging.getLogger("grpohub.rewards")

_GSM8K_ANSWER = re.compile(r"(?<!\S)####[ \t]*([^\s#].*)\Z")
_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", re.DOTALL)
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed[ \t]+([^\s${}]+)")


def accepted_answers(episode: gh.Episode, any_of: bool | None) -> list[str]:
    """The task's answers as text. `any_of` says whether a list holds several, or is one.

    A task without an answer is no fault of the reply, so that raises.
    """
    answer = episode.task.answer
    if answer is None:
        raise ValueError(f"task {episode.task.id!r} has no answer to compare the reply with")
    if not isinstance(answer, list | tuple | set | frozenset) or any_of is False:
        return [str(answer).strip()]
    members = [str(member).strip() for member in answer]
    is_text = bool(answer) and all(isinstance(member, str) for member in answer)
    is_set = isinstance(answer, set | frozenset)
    if any_of or is_set or (is_text and isinstance(answer, tuple)):
        if not members:
            raise ValueError(f"task {episode.task.id!r} has an empty list of accepted answers")
        return members
    _warn_of_list("several accepted answers" if is_text else "one answer")
    return [*members, str(answer)] if is_text else [str(answer)]


@functools.cache
def _warn_of_list(reading: str) -> None:
    log.warning(
        "A task's answer is a list, which is read as %s. To choose, set the reward's option "
        "any_of: true accepts each item, and false only the whole list.",
        reading,
    )


def final_answer(solution: str) -> str:
    """What follows GSM8K's `####`, or is in MATH's last `\\boxed{}`, or else the whole text."""
    marked = marked_answers(solution)
    return marked[-1] if marked else solution


def marked_answers(text: str) -> list[str]:
    """What the text marks as final: a last line after `####`, or the last line of boxes."""
    text = text.strip()
    gsm8k = _GSM8K_ANSWER.search(text.rpartition("\n")[2])
    if gsm8k and "\\boxed" not in gsm8k[1]:
        return [gsm8k[1].strip()]
    boxes = _boxes(text) or [found.span(1) for found in _BOX_WITHOUT_BRACES.finditer(text)]
    if not boxes:
        return []
    line_start = text.rfind("\n", 0, boxes[-1][0])
    return [text[start:end].strip() for start, end in boxes if end > line_start]


def _boxes(text: str) -> list[tuple[int, int]]:
    """Where the content of each closed box lies. A box around another one does not count."""
    boxes = []
    start = 0
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1]:
            start = token.end()
            depth = 1
        elif depth and token[0] in "{}":
            depth += 1 if token[0] == "{" else -1
            if not depth:
                boxes.append((start, token.start()))
    return boxes
