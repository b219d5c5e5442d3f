"""The reward for the fields of a JSON object."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import grpohub as gh
from grpohub_rewards.answers import accepted_answers
from grpohub_rewards.schemas import refuse_constant
from grpohub_rewards.spelling import normalised
from grpohub_rewards.tags import answer_in

_OBJECT_START = re.compile(r'\{\s*"')
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+]?[0-9]{1,4})?")
_WORDS = {"true": True, "false": False, "null": None, "": None}
# A number with a huge exponent raises an ArithmeticError.
_UNREADABLE = (ValueError, ArithmeticError, RecursionError)


@gh.reward
def json_fields(
    episode: gh.Episode, tag: str = "", ignore_case: bool = False, any_of: bool | None = None
) -> float:
    """The share of the answer's fields that the reply's JSON object gets right.

    The object may stand in a code fence or in prose. A reply with a second object, or with a key
    twice, scores 0. Other fields are ignored.
    """
    answers = _answers(episode, any_of)
    given = _only_object(answer_in(episode.reply, tag) or "")
    return max(
        sum(key in given and _equal(given[key], answer[key], ignore_case) for key in answer)
        / len(answer)
        for answer in answers
    )


def _answers(episode: gh.Episode, any_of: bool | None) -> list[dict[str, Any]]:
    task = episode.task
    if isinstance(task.answer, Mapping):
        texts = [json.dumps(dict(task.answer), default=str)]
    else:
        texts = accepted_answers(episode, any_of)
    answers = list(filter(None, map(_only_object, texts)))
    if not answers:
        raise ValueError(
            f"the answer of task {task.id!r}, {task.answer!r:.60}, is no JSON object with fields. "
            """For a dataset, name the columns in a list: --set 'env.answer=["a", "b"]'"""
        )
    return answers


def _only_object(text: str) -> dict[str, Any]:
    """The text's object. It is empty if there is none, a broken one, or more than one."""
    if (start := _OBJECT_START.search(text)) is None:
        return {}
    try:
        found, end = _JSON.raw_decode(text, start.start())
    except _UNREADABLE:
        return {}
    return {} if _OBJECT_START.search(text, end) else found


def _equal(given: Any, wanted: Any, ignore_case: bool) -> bool:
    if isinstance(given, str) and isinstance(wanted, str):
        return normalised(given.strip(), ignore_case) == normalised(wanted.strip(), ignore_case)
    given = _typed(given)
    wanted = _typed(wanted)
    # Python's True equals 1.
    if type(given) is not type(wanted):
        return False
    if isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(
            _equal(given[key], wanted[key], ignore_case) for key in wanted
        )
    if isinstance(wanted, list):
        return len(given) == len(wanted) and all(
            _equal(*pair, ignore_case) for pair in zip(given, wanted, strict=True)
        )
    return bool(given == wanted)


def _typed(value: Any) -> Any:
    """The number, boolean or null that a text spells, because a CSV file has only text."""
    if not isinstance(value, str):
        return value
    text = normalised(value.strip(), ignore_case=True)
    return Decimal(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, value)


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


_JSON = json.JSONDecoder(
    object_pairs_hook=_with_distinct_keys,
    parse_constant=refuse_constant,
    parse_float=Decimal,
    parse_int=Decimal,
)
