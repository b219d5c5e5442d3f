"""The grammar of a string that is not written as JSON, for which llguidance has none."""

from collections.abc import Iterable

import llguidance

from grpohub.chat.grammars.lark import Lark, Pattern, Piece, literal, repetition, text_without
from grpohub.types.json_schemas import JsonSchema

BARE_KEY = Pattern(r'/[^\s{}\[\],:"<>]([^\n{}\[\],:"<>]*[^\s{}\[\],:"<>])?/')
"""A key that every format without quotes can read back."""

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"\d{{4}}-({_DAY})|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_HOST = "[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_UP_TO_GROUPS = ["", *(f"({_GROUP}(:{_GROUP}){{0,{n}}})?" for n in range(7))]
_SHORT_IPV6 = "|".join(f"{_UP_TO_GROUPS[n]}::{_UP_TO_GROUPS[7 - n]}" for n in range(8))
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}\.[a-zA-Z]{{2,}}",
    "hostname": _HOST,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|{_SHORT_IPV6}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}
"""llguidance knows the same formats for JSON."""


def without_unknown_format(schema: JsonSchema) -> JsonSchema:
    """The standard takes a format such as pydantic's `path` for a remark."""
    return {key: value for key, value in schema.items() if key != "format" or value in _FORMATS}


def bare_string(lark: Lark, schema: JsonSchema, banned: Iterable[str]) -> list[Piece]:
    """The schema's strings that contain none of the banned texts."""
    if combined := schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}:
        raise ValueError(f"this model's tool format cannot hold a string to `{min(combined)}`")
    patterns = [text_without(banned)]
    if "enum" in schema or "const" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        texts = (literal(value).expression for value in values if isinstance(value, str))
        patterns.append(Pattern(" | ".join(texts)))
    regexes = []
    if schema.keys() & {"minLength", "maxLength"}:
        regexes.append(f"(?s:.{repetition(schema.get('minLength', 0), schema.get('maxLength'))})")
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere, and a terminal matches the whole text.
        before = "" if pattern.startswith("^") else "(?s:.*)"
        is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        regexes.append(f"{before}({body}){'' if is_anchored else '(?s:.*)'}")
    if schema.get("format") in _FORMATS:
        regexes.append(_FORMATS[schema["format"]])
    patterns += [Pattern(f"/{llguidance.regex_to_lark(regex, 'dw')}/") for regex in regexes]
    if len(patterns) == 1:
        return lark.with_tags(patterns[0])
    return [Pattern(" & ".join(f"({pattern.expression})" for pattern in patterns))]
