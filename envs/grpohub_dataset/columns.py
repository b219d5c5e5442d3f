"""Finding the columns, and reading a row's prompt and answer from them."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

ROLES = ("system", "user", "assistant", "tool")
SHOWN_COLUMNS = 12

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class JsonNumber(float):
    """A number of a JSON file with its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    @classmethod
    def of(cls, text: str) -> "JsonNumber":
        number = cls(text)
        number.text = text
        return number


@dataclass(frozen=True)
class ColumnNames:
    prompt: str
    answer: str

    def resolve(self, names: Iterable[str]) -> tuple[str, str | None, str | None]:
        """The columns of the prompt, the answer and the id, as the file spells them."""
        names = list(names)
        prompt, answer, id_column = (
            _find(name, names) for name in (self.prompt, self.answer, "id")
        )
        listed = ", ".join(repr(name[:40]) for name in names[:SHOWN_COLUMNS]) or "none"
        if prompt is None:
            raise ValueError(
                f"there is no column {self.prompt!r}, only {listed}; name one with "
                "--set env.prompt=NAME"
            )
        only_prompts = self.answer == "answer" and set(names) <= {prompt, id_column}
        if answer is None and self.answer and not only_prompts:
            raise ValueError(
                f"there is no column {self.answer!r}, only {listed}; name one with "
                "--set env.answer=NAME, or none with --set env.answer="
            )
        return prompt, answer, id_column


def folded(name: str) -> str:
    return " ".join(name.removeprefix("\ufeff").casefold().split())


def _find(wanted: str, names: list[str]) -> str | None:
    found = [name for name in names if wanted and folded(name) == folded(wanted)]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {wanted!r}; rename all but one")
    return found[0] if found else None


def as_answer(value: Any) -> str:
    match value:
        case [{"role": "assistant", "content": content}]:
            return as_text(content, "answer")
    return as_text(value, "answer")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, JsonNumber):
        return value.text
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        raise ValueError(f"the {what} is bytes, not text")
    missing = value is None or value != value  # a data frame marks a missing value as NaN
    if missing or not (text := str(value).strip()):
        raise ValueError(f"the {what} is empty; fill it in or remove the row")
    return text


def as_prompt(value: Any) -> str | list[dict[str, Any]]:
    # A spreadsheet's cell holds messages as JSON.
    if isinstance(value, str) and _MESSAGES.match(value):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(
                f"the prompt looks like chat messages, but is not JSON: {error}"
            ) from None
    if not isinstance(value, list | dict):
        return as_text(value, "prompt")
    if not (value and isinstance(value, list) and all(map(_is_message, value))):
        raise ValueError(
            "a prompt must be text, or a list of messages that each have text as their content and "
            f"a role among {', '.join(ROLES)}"
        )
    if value[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with the assistant's reply; move that to the answer")
    return [{key: item for key, item in sorted(m.items()) if item is not None} for m in value]


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and value.get("role") in ROLES
        and isinstance(value.get("content"), str)
    )
