"""Parsers from each model family's tool-call format to the form that a `ToolEnv` takes.

What cannot be read is left in tags as it is, so that the model is told of its mistake.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpohub.api.tool_calls import JSON_STRING, call_from_json, in_tags, read_json, write_call
from grpohub.rollout.markup_calls import Markup

Schemas = Sequence[Mapping[str, Any]]
Dialect = Callable[[str, Schemas], str]

_XML = Markup(r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>", "</parameter>", "</function>")
_KEYED = Markup(r"([\w.-]++)", r"<arg_key>([^<]*)</arg_key>\s*+<arg_value>", "</arg_value>", "")
_PYTHON_TAG = "<|python_tag|>"
_BARE_NAME = re.compile(r'"(?:name|function)"\s*+:\s*+"([^"]*)"')
_BARE_ARGUMENTS = re.compile(r'"(?:parameters|arguments)"\s*+:')
_MARKER = "[TOOL_CALLS]"
_NAMED = re.compile(r"\s*+([^\[\]{}\"]*+)(?:\[CALL_ID\][^\[]*+)?\[ARGS\]")
_UNTIL_MARKER = re.compile(rf'(?:(?!{re.escape(_MARKER)})[^"\\]|{JSON_STRING})*+', re.DOTALL)


def tagged_json(text: str, tools: Schemas) -> str:
    """Qwen 2.5 and 3, Hermes, and the prompted format: the form itself."""
    return text


def tagged_xml(text: str, tools: Schemas) -> str:
    """Qwen 3.5 and Qwen3-Coder: <function=NAME><parameter=KEY>VALUE</parameter></function>."""
    return _markup(text, tools, _XML, padding="\n")


def tagged_keys(text: str, tools: Schemas) -> str:
    """GLM: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>."""
    return _markup(text, tools, _KEYED, padding="")


def bare_json(text: str, tools: Schemas) -> str:
    """Llama 3: the whole reply is {"name": NAME, "parameters": {...}}."""
    body = text.strip().removeprefix(_PYTHON_TAG).strip()
    if not body.startswith("{"):
        return text
    value = _json(body)
    call = call_from_json(value)
    names = {tool["function"]["name"] for tool in tools}
    has_arguments = bool(_BARE_ARGUMENTS.search(body))
    if text.lstrip().startswith(_PYTHON_TAG):
        is_call = True
    elif not call.problem:
        is_call = has_arguments or call.name in names
    elif isinstance(value, dict):
        # Only a tool's name tells a call of the wrong shape from an answer in JSON.
        function = value["function"] if isinstance(value.get("function"), dict) else value
        is_call = isinstance(function.get("name"), str) and function["name"] in names
    else:
        named = _BARE_NAME.search(body)
        is_call = named is not None and (has_arguments or named[1] in names)
    if not is_call:
        return text
    return in_tags(body) if call.problem else write_call(call.name, call.arguments)


def bracketed(text: str, tools: Schemas) -> str:
    """Mistral: [TOOL_CALLS]NAME[ARGS]{...}, or [TOOL_CALLS] and a JSON list of calls."""
    position = _next_marker(text, 0)
    pieces = [text[:position]]
    while position < len(text):
        start = position + len(_MARKER)
        # A marker inside a JSON string is text, unless the call cannot be read that way.
        scanned = _UNTIL_MARKER.match(text, start)
        position = _next_marker(text, scanned.end() if scanned else start)
        calls = _bracketed_calls(text[start:position], tools)
        if calls is None:
            position = _next_marker(text, start)
        pieces.append(calls or in_tags(text[start:position]))
    return "".join(pieces)


DIALECTS: tuple[Dialect, ...] = (tagged_json, tagged_xml, tagged_keys, bare_json, bracketed)


def _next_marker(text: str, start: int) -> int:
    found = text.find(_MARKER, start)
    return len(text) if found < 0 else found


def _bracketed_calls(body: str, tools: Schemas) -> str | None:
    """The calls behind one marker, or None if they are not JSON."""
    if any(body.strip() == tool["function"]["name"] for tool in tools):
        return write_call(body.strip(), {})
    try:
        if named := _NAMED.match(body):
            return write_call(named[1].strip(), read_json(body[named.end() :].strip() or "null"))
        value = read_json(body)
    except ValueError:
        return None
    calls = value if isinstance(value, list) else [value]
    return "".join(in_tags(json.dumps(call, ensure_ascii=False)) for call in calls)


def _markup(text: str, tools: Schemas, markup: Markup, padding: str) -> str:
    """`padding` is what the format writes on either side of a value."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    pieces = []
    position = 0
    for call in markup.find_calls(text):
        properties = schemas.get(call.name, {}).get("properties", {})
        arguments = {
            key: _typed(value.removeprefix(padding).removesuffix(padding), properties.get(key, {}))
            for key, value in call.arguments.items()
        }
        pieces += [text[position : call.start], write_call(call.name, arguments)]
        position = call.end
    return "".join(pieces) + text[position:]


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """An argument's value. Markup has no quotes, so only the schema tells 7 from "7"."""
    types = [option.get("type") for option in schema.get("anyOf", [schema])]
    if "null" in types and text in ("null", "None"):
        return None
    return text if "string" in types else _json(text)


def _json(text: str) -> Any:
    """The value, or the text itself if it is not JSON."""
    try:
        return read_json(text)
    except ValueError:
        return text
