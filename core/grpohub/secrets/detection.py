"""What counts as a secret: by a setting's name, by its type, or by the form of its text."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import pydantic

_SECRET_TYPES = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

# Names are matched in snake case, so `accessToken` and `X-Access-Token` are alike.
_SECRET_NAME = re.compile(
    r"(^|_)(pass(wd|word|phrase)s?|pgpassword|pwd|secrets?|credentials?|authorization|cookies?"
    r"|(api|access|secret|private|auth|license|subscription|account|master|signing)_?keys?"
    r"|(api|access|refresh|auth|bearer|session|security|hf|hub)_?token"
    r"|(openai|anthropic|openrouter|wandb|hf|tinker|judge)_key)$"
)
_FIELD_KEY = re.compile(
    r"(answer|prompt|question|id|text|label|target|input|output|sort|info)_keys?"
    r"|(\w+_)?(stop|eos|bos|pad|unk|sep|cls|mask|start|end|image|special|think)_token"
    r"|(yes|no|true|false|positive|negative)_token"
)
"""These name a field of the data or a token of the model, and never hold a secret."""
_KEY_NAME = re.compile(r"(^|_)(keys?|auth)$")
_WORD = r"[^\W\d_]{1,20}\d{0,2}"
_FIELD_NAME = re.compile(rf"_*{_WORD}([_. ]+({_WORD}|\d{{1,4}}))*(/[a-z0-9_/@-]+)?|.{{1,3}}")
"""A value under a name such as `key` is no secret if it reads like a column or a metric."""
_MODEL_TOKEN = re.compile(r"\s*([<\[].*[>\]]|\S{0,3}|\W+|[A-Za-z ]+:|[A-Z]+( [A-Z]+)+)\s*")
"""A value under a name such as `answer_token` is no secret if it reads like a marker in text."""
_TABLE_OF_SECRETS = re.compile(r"(^|_)(cookies|credentials|secrets|passwords|api_keys)$")
_TABLES_OF_LABELS = ("rewards", "envs", "trackers", "advantages", "losses", "arms")
_DATA = re.compile(r"(^|\.)(env\.rows|env\.commits|sft\.commits)($|\.)")
"""A dataset's rows and its commit are data, whatever it or its columns are called."""

_VALUE = r"(?!(?:VALUE|None|True|False)\b)(?P<value>[^\s\"'&;,<>{}\[\]()$\\]{4,})"
_NAME = r"(?<![\w-])(?P<name>[\w-]{1,60}+)"
_IN_QUERY = re.compile(rf"[?&]{_NAME}={_VALUE}")
_NAMED = (
    re.compile(rf"{_NAME}=[\"']?{_VALUE}"),
    re.compile(rf"[\"']{_NAME}[\"']: ?[\"'](?:Bearer |Basic )?{_VALUE}"),
    re.compile(rf"(?<![\w-])--(?P<name>[\w-]{{1,60}}+) +{_VALUE}"),
    re.compile(r"(?P<name>Authorization|Cookie|X-[\w-]{1,60}+): (?:Bearer |Basic )?" + _VALUE),
)
"""A name with its value, as in a connection string, JSON, a command line and an HTTP header."""
_URL_USER = re.compile(r"://(?!git@)(?P<value>[^/\s?#]{1,500})@")
_PROVIDER_KEYS = re.compile(
    r"(?<![\w-])(?P<value>sk-(?=[\w-]{0,40}\d)[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}"
    r"|github_pat_\w{30,}|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abp]-[\w-]{20,})"
    r"|Bearer (?P<bearer>(?=[\w.~+/-]{0,60}[\d_-])[\w.~+/=-]{8,})"
)


def secrets_in(key: str, value: Any) -> Iterator[str]:
    """The secrets in a setting's value, however deep. `key` is the setting's dotted key."""
    if _DATA.search(key):
        return
    if isinstance(value, _SECRET_TYPES):
        secret = value.get_secret_value()
        yield from _parts(secret.decode("latin-1") if isinstance(secret, bytes) else str(secret))
    elif isinstance(value, Mapping | pydantic.BaseModel):
        for name, item in dict(value).items():
            yield from secrets_in(f"{key}.{name}", item)
    elif isinstance(value, list | tuple | set | frozenset):
        item_key = key
        for item in value:
            yield from secrets_in(item_key, item)
            # In a command line, a flag names the item that follows it.
            is_flag = isinstance(item, str) and re.fullmatch(r"--[\w-]+", item)
            item_key = item if is_flag else key
    elif isinstance(value, str | pydantic.AnyUrl) and (text := str(value)):
        if _is_named_secret(key, text):
            yield from _parts(text)
        for start, end in spans_of_secrets(text):
            yield from _parts(text[start:end])
    elif type(value) is int and 10**5 <= value < 10**100 and _has_secret_name(key):
        # `--set env.password=123456` is read as a number.
        yield str(value)


def spans_of_secrets(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each part that has the form of a secret, such as a URL's password."""
    for found in _URL_USER.finditer(text):
        yield found.span("value")
    for found in _PROVIDER_KEYS.finditer(text):
        yield found.span("value" if found["value"] else "bearer")
    for found in _IN_QUERY.finditer(text):
        is_signature = re.search(r"(^|_)sig(nature)?$", _snake_case(found["name"]))
        if is_signature or _is_named_secret(found["name"], found["value"]):
            yield found.span("value")
    for pattern in _NAMED:
        for found in pattern.finditer(text):
            name, value = found["name"], found["value"]
            # In free text, `key=` and `token=` are mostly code, so their value must also be long.
            if _has_secret_name(name) or (len(value) >= 16 and _is_named_secret(name, value)):
                yield found.span("value")


def _has_secret_name(key: str) -> bool:
    """Whether the key alone says that its value is a secret."""
    grandparent, parent, name = ["", "", *key.split(".")][-3:]
    is_label = grandparent in _TABLES_OF_LABELS
    in_table_of_secrets = not is_label and _TABLE_OF_SECRETS.search(_snake_case(parent))
    return bool(in_table_of_secrets or _SECRET_NAME.search(_snake_case(name)))


def _is_named_secret(key: str, text: str) -> bool:
    """Whether this text is a secret under this key. Under `key` or `token`, its form decides."""
    name = _snake_case(key.rpartition(".")[2])
    if _has_secret_name(key):
        return True
    if _FIELD_KEY.fullmatch(name):
        return False
    if _KEY_NAME.search(name):
        return len(text) > 100 or not _FIELD_NAME.fullmatch(text)
    return name.rpartition("_")[2] == "token" and not _MODEL_TOKEN.fullmatch(text)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def _parts(secret: str) -> Iterator[str]:
    """The secret, and what a client or a server may quote of it alone."""
    yield secret
    yield secret.strip()
    if found := re.fullmatch(r"(?:Bearer|Basic|Token) (\S+)", secret, re.IGNORECASE):
        yield found[1]
    elif found := re.fullmatch(r"[^:\s]*:(\S+)", secret):
        # A user and a password, which HTTP sends in base64.
        yield from (found[1], unquote(found[1]))
        yield base64.b64encode(unquote(secret).encode(errors="replace")).decode()
    else:
        yield from re.findall(r"(?:^|; ?)[\w-]+=([^;\s=][^;\s]*)", secret)  # These are cookies.
