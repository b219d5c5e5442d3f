"""Resolved settings as TOML, without secrets."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import pydantic_core
import tomli_w

from grpohub.api.validation import values_of
from grpohub.config.schema import Settings
from grpohub.registry.scope import object_name
from grpohub.secrets.redaction import is_secret


class _Unsaved(Exception):
    """A value that is secret, or that TOML cannot hold."""


def to_toml(settings: Settings | Mapping[str, Any]) -> str:
    """A file that `--config` accepts. Its first lines name any setting that was left out."""
    left_out: list[str] = []
    text = tomli_w.dumps(_plain(settings, "", left_out))
    notes = "".join(
        f"# Not saved, as a secret or an object: {ascii(key)[1:-1]}\n" for key in left_out
    )
    return notes + text


def _plain(value: Any, key: str, left_out: list[str]) -> Any:
    if isinstance(description := getattr(value, "__grpohub_description__", None), str):
        return object_name(description)
    if isinstance(value, pydantic.BaseModel):
        value = values_of(value)
    if isinstance(value, Mapping):
        table = {}
        for name, item in value.items():
            inner = f"{key}.{name}".lstrip(".")
            try:
                if item is not None:
                    table[str(name)] = _plain(item, inner, left_out)
            except _Unsaved:
                left_out.append(inner)
        return table
    if value is None or is_secret(key, value):
        raise _Unsaved
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # A set's order differs between processes.
    if isinstance(value, list | tuple):
        return [_plain(item, key, left_out) for item in value]
    if isinstance(value, re.Pattern) and value.flags != re.compile(value.pattern).flags:
        raise _Unsaved
    if isinstance(value, Path):
        return str(value.expanduser().resolve())
    if type(value) in (str, bool, int, float):
        return value
    try:
        return _plain(pydantic_core.to_jsonable_python(value), key, left_out)
    except pydantic_core.PydanticSerializationError:
        raise _Unsaved from None
