"""A row's values as text, and the JSON that a cell may hold."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpohub as gh

Row = tuple[str, dict[str, Any]]
"""A row's file and place, for error messages, and its values by column."""


class JsonNumber(float):
    """A number of a JSON file with its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    @classmethod
    def of(cls, text: str) -> "JsonNumber":
        number = cls(text)
        number.text = text
        return number


JSON = json.JSONDecoder(parse_float=JsonNumber.of)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value  # A data frame marks a missing value as NaN.


def is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {})


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str) and (text := value.strip()):
        return text
    if isinstance(value, JsonNumber):
        return value.text
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        raise ValueError(f"the {what} is bytes, not text")
    if is_blank(value):
        raise ValueError(f"the {what} is empty; fill it in or remove the row")
    return str(value).strip()


def as_written(value: Any, what: str) -> str:
    """Like `as_text`, but 27 is "27" even if a column of floats stores it as 27.0."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return as_text(int(value) if is_whole else value, what)


def unpacked(value: Any) -> Any:
    """The list or object that a cell holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return JSON.decode(value)
        except (ValueError, RecursionError):
            return value
    return value


@contextmanager
def located(place: str) -> Iterator[None]:
    """Report what is wrong with a row as the user's mistake, at the row's place."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise gh.UsageError(f"{place}: {error}.") from None


def numbered(name: object, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
