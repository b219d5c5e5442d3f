"""Refusing a column that would join the prompts, but holds their answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import grpohub as gh
from grpohub_dataset import messages
from grpohub_dataset.fields import Field
from grpohub_dataset.labels import by_name
from grpohub_dataset.object_answers import ObjectAnswer
from grpohub_dataset.parsed_row import Answer
from grpohub_dataset.values import as_written, is_empty, unpacked

LEAKING_SHARE = 0.9
"""It takes nearly all rows, because a text to correct is now and then its own answer."""


class AnswerLeaks:
    """Counts the rows in which a column, or one field of it, is the answer or works it out.

    A passage that only contains the answer is no leak: that is reading comprehension.
    """

    def __init__(self) -> None:
        self._rows = 0
        self._leaks: Counter[tuple[str, str]] = Counter()

    def count(
        self,
        columns: Iterable[str],
        row: Mapping[str, Any],
        answer: Answer,
        source: Field | ObjectAnswer | None,
    ) -> None:
        if answer is None:
            return
        self._rows += 1
        accepted = answer if isinstance(answer, tuple) else (answer,)
        if isinstance(source, ObjectAnswer):
            accepted += tuple(text for _, text in _fields("answer", source.values_in(row)))
        for column in columns:
            for field, text in _fields(column, row[column]):
                if any(_gives_away(text, item) for item in accepted):
                    self._leaks[column, field] += 1

    def refuse(self, name: str) -> None:
        for (column, field), count in self._leaks.items():
            if count >= LEAKING_SHARE * self._rows:
                raise gh.UsageError(
                    f"{name}: {field!r} holds the answer in {count:,} of {self._rows:,} rows, and "
                    f"would be shown to the model. Leave it out with --set env.ignore={column}, "
                    "or name what to show in a template as env.prompt."
                )


def _fields(name: str, cell: Any) -> Iterator[tuple[str, str]]:
    """The cell's texts by their dotted names. Of a conversation, only the last turn counts."""
    value = by_name(unpacked(cell))
    if messages.is_conversation(value):
        yield name, messages.as_messages(value)[-1]["content"].strip()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(f"{name}.{key}", item)
    elif isinstance(value, list) and len(value) == 1:
        yield from _fields(name, value[0])
    elif not is_empty(value):
        yield name, as_written(value, f"column {name!r}")


def _gives_away(text: str, answer: str) -> bool:
    """Worked solutions mark their result as GSM8K and MATH do."""
    if text == answer or text.endswith(f"#### {answer}") or f"\\boxed{{{answer}}}" in text:
        return True
    is_worked_solution = "#### " in answer or "\\boxed{" in answer
    return is_worked_solution and answer in text
