"""Resolved settings as TOML, without secrets."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import pydantic_core
import tomli_w

from grpohub.api.validation import values_of
from grpohub.hub.objects import object_name
from grpohub.settings.schema import Settings

_SECRET_KEY = re.compile(
    r"(^|[_-])((api)?keys?|(?<!stop_)(?<!eos_)(?<!bos_)(?<!pad_)token|secret|passw(or)?d|credentials?"
    r"|authorization)$",
    re.IGNORECASE,
)
# These say which field of the data to read, and hold no secret.
_FIELD_KEY = re.compile(
    r"(answer|prompt|question|id|text|label|target|input|output|sort|info)_keys?"
)
_URL_WITH_PASSWORD = re.compile(
    r"://[^/\s]+@|://\S*[?&][\w-]*(key|token|secret|sig)\w*=", re.IGNORECASE
)
_SECRET_TYPES = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)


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
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # A set's order differs between processes.
    if isinstance(value, list | tuple):
        return [_plain(item, key, left_out) for item in value]
    if isinstance(value, re.Pattern) and value.flags != re.compile(value.pattern).flags:
        raise _Unsaved
    if isinstance(value, Path):
        return str(value.expanduser().resolve())
    if value is None or isinstance(value, _SECRET_TYPES):
        raise _Unsaved
    if type(value) is str:
        name = key.rpartition(".")[2]
        named_secret = _SECRET_KEY.search(name) and not _FIELD_KEY.fullmatch(name)
        if value and (named_secret or _URL_WITH_PASSWORD.search(value)):
            raise _Unsaved
        return value
    if type(value) in (bool, int, float):
        return value
    try:
        return _plain(pydantic_core.to_jsonable_python(value), key, left_out)
    except pydantic_core.PydanticSerializationError:
        raise _Unsaved from None
