"""Keeping secrets out of all that is written: files, logs, errors, reports and trackers.

The process remembers each secret that it meets in a setting or in an environment variable.
Whatever later quotes that value shows `[hidden]` in its place.
"""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote_plus

from grpohub.secrets.detection import secrets_in, spans_of_secrets

HIDDEN = "[hidden]"
MIN_LENGTH = 6
"""A placeholder such as "EMPTY" is not looked for in text, where hiding it would garble words."""
UNIQUE_LENGTH = 12
"""A shorter secret may be part of a word by chance, so it is hidden only where it stands alone."""

_PLACEHOLDERS = ("password", "secret", "api_key")
"""These values are not hidden, because they are also names of settings that a resume asks for."""
_QUOTED_IN_PROSE = re.compile(
    r"(?:api[ _-]?key|(?:access|auth|invalid|bad|expired) token|password|secret)"
    r"(?: provided| is)?:? ['\"]?(?=[\w-]{0,60}[\d-])(?P<value>[\w+/=-]{8,})",
    re.IGNORECASE,
)

_FEW_SECRETS = 200
"""Up to this many, it is quicker to search a text for each secret than to look up its parts."""

_known: dict[str, set[str]] = {}
"""Every spelling of every secret, by its last `MIN_LENGTH` characters."""
_listeners: list[Callable[[set[str]], None]] = []


def remember_secrets(key: str, value: Any) -> None:
    """From now on, hide the secrets in these settings, and in variables such as HF_TOKEN."""
    _redact_logs()
    _remember(secrets_in(key, value))
    for name, text in list(os.environ.items()):
        _remember_variable(name, text)


def known_spellings() -> set[str]:
    """What another process needs for `remember_spellings`, to hide the same secrets."""
    return set().union(*_known.values())


def remember_spellings(spellings: Iterable[str]) -> None:
    _redact_logs()
    new = {text for text in spellings if text not in _known.get(text[-MIN_LENGTH:], ())}
    for text in new:
        _known.setdefault(text[-MIN_LENGTH:], set()).add(text)
    for listener in _listeners if new else ():
        listener(new)


def on_new_spellings(listener: Callable[[set[str]], None]) -> None:
    _listeners.append(listener)


def is_secret(key: str, value: Any) -> bool:
    """Whether a setting holds a secret, or quotes one that is known from another setting."""
    if next(secrets_in(key, value), None) is not None:
        return True
    # A run cannot be opened without these, and a variable such as MODEL_KEY may equal one.
    names_a_part = key.rpartition(".")[2] in ("model", "environment", "name")
    return not names_a_part and _quotes_secret(value)


def redact(value: Any) -> Any:
    """Text, or nested lists and dicts, with the known secrets hidden and all else as it was."""
    return _map_strings(value, _without_known) if _known else value


def redact_data(value: Any) -> Any:
    """`redact` for episodes and results. It spares a password that is a word, like "postgres"."""
    return _map_strings(value, _without_known_except_words) if _known else value


def redact_message(text: str) -> str:
    """`redact` for an error or a log line. It also hides text that has the form of a secret."""
    text = redact(text)
    in_prose = (found.span("value") for found in _QUOTED_IN_PROSE.finditer(text))
    return _without_spans(text, {*spans_of_secrets(text), *in_prose})


def redact_setting(key: str, value: Any) -> Any:
    """A setting or a table of them for display, with `[hidden]` for each that holds a secret."""
    if isinstance(value, Mapping):
        return {name: redact_setting(f"{key}.{name}", item) for name, item in value.items()}
    return HIDDEN if is_secret(key, value) else value


def _map_strings(value: Any, hide: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_strings(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value


def _known_in(text: str) -> list[str]:
    """The secrets in a text, the longest first. A run may know one for each of its episodes."""
    endings: Collection[str]
    if len(_known) <= _FEW_SECRETS:
        endings = list(_known)
    else:
        parts = (text[start : start + MIN_LENGTH] for start in range(len(text)))
        endings = set(filter(_known.__contains__, parts))
    found = [secret for ending in endings for secret in list(_known[ending]) if secret in text]
    return sorted(found, key=len, reverse=True)


def _without_known(text: str, kept: Collection[str] = ()) -> str:
    for secret in _known_in(text):
        if secret not in kept:
            text = _pattern(secret).sub(HIDDEN, text)
    return text


def _without_known_except_words(text: str) -> str:
    """A word is hidden only where the text gives it as a secret, as in `password=WORD`."""
    words = list(filter(_is_word, _known_in(text)))
    if words:
        spans = (span for span in spans_of_secrets(text) if text[slice(*span)] in words)
        text = _without_spans(text, spans)
    return _without_known(text, kept=words)


def _is_word(secret: str) -> bool:
    """Whether a secret could be an ordinary word. Random letters would mix their cases."""
    has_one_case = secret.islower() or secret.isupper() or secret.istitle()
    return len(secret) < UNIQUE_LENGTH and secret.isalpha() and has_one_case


def _without_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _remember(secrets: Iterable[str]) -> None:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    remember_spellings(text for text in spellings if len(text) >= MIN_LENGTH)


@functools.cache
def _remember_variable(name: str, value: str) -> None:
    # Nobody chose to give these to a run, so a short one must not garble its text.
    _remember(secret for secret in secrets_in(name, value) if len(secret) >= UNIQUE_LENGTH)


def _spellings(secret: str) -> set[str]:
    """The secret as it is, and as a URL, JSON or `repr` spells it."""
    # A name such as PWD or GOOGLE_APPLICATION_CREDENTIALS holds a path, which messages need.
    is_path = secret.startswith("/") and os.path.exists(secret)  # noqa: PTH110
    if is_path or len(secret) < MIN_LENGTH or secret in _PLACEHOLDERS:
        return set()
    data = secret.encode(errors="replace")
    in_urls = {quote(data), quote(data, safe=""), quote_plus(data), unquote_plus(secret)}
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], *in_urls}


@functools.cache
def _pattern(secret: str) -> re.Pattern[str]:
    escaped = re.escape(secret)
    is_unique = len(secret) >= UNIQUE_LENGTH
    return re.compile(escaped if is_unique else rf"(?<![^\W_]){escaped}(?![^\W_])")


def _quotes_secret(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_quotes_secret, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_quotes_secret, value))
    if not isinstance(value, str):
        return False
    return any(secret == value or len(secret) >= UNIQUE_LENGTH for secret in _known_in(value))


@functools.cache
def _redact_logs() -> None:
    """Redact each log record as it is made. A filter would miss the handlers that users add."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        # A record that cannot be formatted is left for `logging` to report.
        with contextlib.suppress(Exception):
            _redact_record(record)
        return record

    logging.setLogRecordFactory(make_redacted_record)


def _redact_record(record: logging.LogRecord) -> None:
    """Redact a record. Another library's changes only if it quotes a known secret."""
    is_own = record.name.startswith("grpohub")
    if not (is_own or _known):
        return
    hide = redact_message if is_own else redact
    message = record.getMessage()
    if (hidden := hide(message)) != message:
        record.msg = hidden
        record.args = ()
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        if (hidden := hide(traceback)) != traceback:
            record.exc_text = hidden
        if redact(traceback) != traceback:
            # Some handlers format the exception themselves.
            record.exc_info = None
