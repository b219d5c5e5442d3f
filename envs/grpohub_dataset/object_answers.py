"""An answer that is an object of several columns, as with `env.answer = ["team", "priority"]`."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from grpohub_dataset.fields import Field, find_field, listed
from grpohub_dataset.labels import by_name
from grpohub_dataset.values import as_written, is_blank, unpacked


@dataclass(frozen=True)
class ObjectAnswer:
    fields: dict[str, Field]
    """By the names in `env.answer`, which are the object's keys."""

    @classmethod
    def find(cls, wanted: Iterable[str], columns: list[str]) -> "ObjectAnswer":
        fields = {}
        for name in wanted:
            if (field := find_field(name, columns)) is None:
                raise ValueError(f"env.answer has {name!r}, but the columns are {listed(columns)}")
            fields[name] = field
        return cls(fields)

    def __str__(self) -> str:
        return ", ".join(self.fields)

    def values_in(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: unpacked(by_name(field.value_in(row))) for name, field in self.fields.items()}


def as_json_object(values: Mapping[str, Any]) -> str:
    members = (f"{_quoted(name)}: {_as_json(name, value)}" for name, value in values.items())
    return "{" + ", ".join(members) + "}"


def _as_json(name: str, value: Any) -> str:
    """A value keeps its type, so a CSV file's 007 stays text. An empty cell is null."""
    if is_blank(value):
        return "null"
    text = as_written(value, f"column {name!r}")
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return text if is_number or isinstance(value, list | dict) else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
