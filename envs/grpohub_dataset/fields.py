"""Finding a column, or a field nested in one, by a name such as `reward_model.ground_truth`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from grpohub_dataset.values import is_blank, unpacked

SHOWN_NAMES = 12


class MissingField(ValueError):
    """A row has the column, but not the field inside it."""


@dataclass(frozen=True)
class Field:
    column: str
    """As the file spells it."""
    keys: tuple[str, ...] = ()
    """The keys and list indices that lead from the column to the value."""

    def __str__(self) -> str:
        return ".".join((self.column, *self.keys))

    def value_in(self, row: Mapping[str, Any]) -> Any:
        value = row[self.column]
        for key in self.keys:
            value = self._child(unpacked(value), key)
        return value

    def _child(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            name = key if key in value else find_column(key, value)
            if name is None:
                raise MissingField(f"there is no field {str(self)!r}, only {listed(value)}")
            return value[name]
        if isinstance(value, list):
            if not key.removeprefix("-").isdecimal():
                return [self._child(item, key) for item in value]
            if not -len(value) <= int(key) < len(value):
                raise MissingField(f"there is no field {str(self)!r} in a list of {len(value)}")
            return value[int(key)]
        if is_blank(value):
            return None
        raise ValueError(f"there is no field {str(self)!r}, as {value!r:.40} is not a JSON object")


def find_field(name: str, columns: Iterable[str]) -> Field | None:
    """The field in the column that matches most of the name, so a column called a.b wins."""
    columns = list(columns)
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        column = find_column(".".join(parts[:length]), columns)
        if column is not None:
            return Field(column, tuple(parts[length:]))
    return None


def find_column(wanted: str, columns: Iterable[str]) -> str | None:
    found = [name for name in columns if wanted and folded(name) == folded(wanted)]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {wanted!r}; rename all but one")
    return found[0] if found else None


def folded(name: str) -> str:
    return " ".join(name.removeprefix("\ufeff").casefold().split())


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:SHOWN_NAMES]) or "none"
