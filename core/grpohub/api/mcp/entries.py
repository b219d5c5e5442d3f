"""Reading `ToolEnv.mcp_servers`, in the forms that the configs of MCP clients have."""

import functools
import importlib.metadata
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import pydantic

from grpohub.errors import UsageError, did_you_mean, within
from grpohub.secrets.redaction import remember_secrets

OLDEST_SDK = (2, 4)

_WRAPPERS = ("mcpServers", "servers")
_SYNONYMS = {"transport": "type", "serverUrl": "url", "httpUrl": "url"}
_FOR_OTHER_CLIENTS = ("name", "description", "disabled", "autoApprove", "alwaysAllow", "trust")
"""These keys label a server, or say when a person is asked to approve a call."""
_VARIABLE = re.compile(r"\$\{[\w:-]+\}")


def _as_text(value: Any) -> Any:
    if isinstance(value, pydantic.SecretStr):
        return value.get_secret_value()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_AS_TEXT = pydantic.BeforeValidator(_as_text)
_Text = Annotated[str, _AS_TEXT]
_Header = Annotated[
    str, pydantic.StringConstraints(strip_whitespace=True, pattern="^[ -~\\s]*$"), _AS_TEXT
]


class _Entry(pydantic.BaseModel, coerce_numbers_to_str=True, defer_build=True):
    place: str
    """Where it stands in `mcp_servers`."""


class StdioEntry(_Entry):
    type: Literal["stdio"] = "stdio"
    command: Annotated[_Text, pydantic.Field(min_length=1)]
    args: list[_Text] = []
    env: dict[str, _Text] = {}
    cwd: _Text | None = None

    def __str__(self) -> str:
        return f"{self.place} ({Path(self.command).name})"


class HttpEntry(_Entry):
    type: Literal["http", "streamable-http", "streamable_http", "streamableHttp", "sse", ""] = ""
    url: Annotated[pydantic.AnyHttpUrl, _AS_TEXT]
    headers: dict[str, _Header] = {}

    def __str__(self) -> str:
        # Some services put the key in the URL's path.
        return f"{self.place} ({self.url.host}:{self.url.port})"

    @property
    def is_sse(self) -> bool:
        """Whether the server has the transport that Streamable HTTP replaced."""
        if self.type:
            return self.type == "sse"
        return urlsplit(str(self.url)).path.rstrip("/").endswith("/sse")


Entry = StdioEntry | HttpEntry


def read_entries(given: Any) -> list[Entry]:
    """The servers to connect to. Their secrets are hidden from now on. Raises `UsageError`."""
    entries = []
    for place, fields in _by_place(given).items():
        with within(place):
            if not isinstance(fields, Mapping):
                raise UsageError(
                    'an entry is a dict such as {"command": ..., "args": [...]} or {"url": ...}, '
                    f"not a {type(fields).__name__}."
                )
            if not fields.get("disabled"):
                entries.append(_entry(place, fields))
    if entries:
        _check_sdk()
    return entries


def _by_place(given: Any) -> dict[str, Any]:
    if isinstance(given, list | tuple):
        return {f"mcp_servers[{index}]": fields for index, fields in enumerate(given)}
    if not isinstance(given, Mapping):
        raise UsageError(f"mcp_servers must be a list of dicts, not a {type(given).__name__}.")
    if "command" in given or "url" in given:
        return {"mcp_servers": given}
    for wrapper in _WRAPPERS:
        if wrapper in given:
            return _by_place(given[wrapper])
    return {f"mcp_servers[{name!r}]": fields for name, fields in given.items()}


def _entry(place: str, given: Mapping[str, Any]) -> Entry:
    fields = {
        _SYNONYMS.get(key, key): value
        for key, value in given.items()
        if key not in _FOR_OTHER_CLIENTS and value not in (None, {}, [])
    }
    remember_secrets("mcp_servers", fields)
    kind = _kind(fields)
    try:
        entry = kind.model_validate({**fields, "place": place})
    except pydantic.ValidationError as error:
        # The error's own text quotes the value, which may be a secret.
        problems = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}." for p in error.errors()]
    else:
        _check_has_no_variable(entry, fields.get("url"))
        if isinstance(entry, StdioEntry):
            _check_can_run(entry)
        return entry
    raise UsageError(" ".join(problems))


def _kind(fields: Mapping[str, Any]) -> type[Entry]:
    known = {*StdioEntry.model_fields, *HttpEntry.model_fields} - {"place"}
    for key in map(str, fields):
        if "timeout" in key.lower():
            raise UsageError(f"leave {key!r} out; the time limit is the setting rollout.timeout.")
        if key not in known:
            hint = did_you_mean(key, known)
            raise UsageError(f"unknown key {key!r}{hint} The keys: {', '.join(sorted(known))}.")
    if ("command" in fields) == ("url" in fields):
        raise UsageError("an entry must have either 'command' or 'url'.")
    kind, main_key = (StdioEntry, "command") if "command" in fields else (HttpEntry, "url")
    for key in fields:
        if key not in kind.model_fields:
            raise UsageError(f"{key!r} does not go with {main_key!r}.")
    return kind


def _check_has_no_variable(entry: Entry, url: object) -> None:
    """Some clients fill these in. Here a task's text may be in an entry, and must stay text."""
    if isinstance(entry, HttpEntry):
        matches = list(map(_VARIABLE.search, [str(url), *entry.headers.values()]))
    else:
        # Further on in an argument, a variable may be meant for a shell or for the server.
        texts = [entry.command, entry.cwd or "", *entry.args, *entry.env.values()]
        matches = list(map(_VARIABLE.match, texts))
    for found in filter(None, matches):
        raise UsageError(f"{found[0]} is not filled in; give the value, as from os.environ.")


def _check_can_run(entry: StdioEntry) -> None:
    folder = Path(entry.cwd or ".").expanduser()
    if not folder.is_dir():
        raise UsageError(f"cwd {entry.cwd!r} is not a folder.")
    program = str((folder / entry.command).absolute()) if "/" in entry.command else entry.command
    if shutil.which(program, path=entry.env.get("PATH")) is None:
        fix = "give only the program, and put the rest into 'args'"
        if " " not in entry.command:
            fix = "install it, or give its whole path"
        raise UsageError(f"the command {entry.command!r} was not found; {fix}.")


@functools.cache
def _check_sdk() -> None:
    oldest = ".".join(map(str, OLDEST_SDK))
    advice = f"mcp_servers needs grpohub's extra `mcp`: pip install 'mcp>={oldest}'"
    try:
        version = importlib.metadata.version("mcp")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(advice) from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_SDK:
        raise UsageError(f"{advice} (this is {version})")
