"""Parsing a TOML file of settings and `--set` flags, within limits on their size."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpohub.config.dicts import MAX_DEPTH, SettingsDict
from grpohub.errors import UsageError

MAX_FILE_BYTES = 1_000_000
MAX_DIGITS = 1000

_TOO_LARGE = 10**MAX_DIGITS
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*",
    re.DOTALL,
)
_LONG_KEY = re.compile(
    rf"(?:^|[{{,])[ \t\[]*+[\w-]++(?:[ \t]*+\.[ \t]*+[\w-]++){{{MAX_DEPTH + 1}}}", re.MULTILINE
)


def read_file(path: Path) -> SettingsDict:
    """A TOML file in UTF-8, with or without a byte-order mark."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the settings file {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES:,} bytes; is it a settings file?")
    try:
        return _parse(data.decode("utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"{path} has a number of over {MAX_DIGITS:,} digits.") from None


def read_flags(flags: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values of KEY=VALUE flags and their text, by key. What is not TOML is a string."""
    values = {}
    flag_texts = {}
    for flag in flags:
        key, equals, text = flag.partition("=")
        key = key.strip()
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as batch.prompts=8, but got {flag!r}.")
        flag_texts[key] = text
        try:
            # The list keeps a "#" or a line break in the text from cutting the value short.
            (values[key],) = _parse(f"value = [{text}]", f"--set {key}")["value"]
        except UsageError:
            raise
        except ValueError:
            values[key] = {"True": True, "False": False}.get(text, text)
    return values, flag_texts


def _parse(text: str, where: str) -> SettingsDict:
    """Raises a plain `ValueError` for an integer that is too long, as `tomllib` itself does."""
    too_deep = UsageError(f"{where} nests more than {MAX_DEPTH} levels deep.")
    # tomllib takes time and memory that grow with the square of a dotted key's length.
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("_", text)):
        raise too_deep
    try:
        layer = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [layer]
    for _ in range(MAX_DEPTH + 1):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        values = [value for values in inner for value in values]
        if any(isinstance(value, int) and abs(value) >= _TOO_LARGE for value in values):
            raise ValueError("an integer is too long")
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return layer
