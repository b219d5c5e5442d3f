"""Parsers from each model family's tool-call format to the form that a `ToolEnv` takes.

What cannot be read is left in tags as it is, so that the model is told of its mistake.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from grpohub.chat.families import harmony
from grpohub.chat.families.markup_calls import Markup
from grpohub.types.json_schemas import alternatives
from grpohub.types.tool_calls import (
    CLOSE,
    JSON_STRING,
    call_from_json,
    in_tags,
    read_json,
    write_call,
)
from grpohub.types.tool_descriptions import ToolSchemas

Dialect = Callable[[str, ToolSchemas], str]
"""A function that rewrites the calls in a reply's text, given the tools that the model has."""

CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")
"""The tokens with which gpt-oss, Gemma 4, GLM and Llama end a turn that calls a tool."""

PYTHON_TAG = "<|python_tag|>"
"""The token with which Llama may start a call."""

_XML = Markup(r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>", "</parameter>", "</function>")
_KEYED = Markup(r"([\w.-]++)", r"<arg_key>([^<]*)</arg_key>\s*+<arg_value>", "</arg_value>", "")
_BARE_NAME = re.compile(r'"(?:name|function)"\s*+:\s*+"([^"]*)"')
_BARE_ARGUMENTS = re.compile(r'"(?:parameters|arguments)"\s*+:')
_MARKER = "[TOOL_CALLS]"
_NAMED = re.compile(r"\s*+([^\[\]{}\"]*+)(?:\[CALL_ID\][^\[]*+)?\[ARGS\]")
_UNTIL_MARKER = re.compile(rf'(?:(?!{re.escape(_MARKER)})[^"\\]|{JSON_STRING})*+', re.DOTALL)
_QUOTE = '<|"|>'
_QUOTED_CALL = re.compile(
    r'<\|tool_call>((?:<\|"\|>.*?<\|"\|>|(?!<tool_call\|>|<\|tool_call>).)*+)(<tool_call\|>)?',
    re.DOTALL,
)
_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^{}\[\],:"]++):')
_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE} ?"
_DSML_BLOCK = re.compile(rf"\s*<{_DSML}\w*calls>|</{_DSML}\w*calls>")
_DSML_CALL = re.compile(
    rf'<{_DSML}invoke name="([^"]*)">(.*?)(</{_DSML}invoke>|(?=<{_DSML}invoke )|\Z)', re.DOTALL
)
_DSML_ARGUMENT = re.compile(
    rf'<{_DSML}parameter name="([^"]*)" string="(true|false)">(.*?)(</{_DSML}parameter>|\Z)',
    re.DOTALL,
)


def tagged_json(text: str, tools: ToolSchemas) -> str:
    """Qwen 2.5 and 3, Hermes, and the prompted format already write that form."""
    return text


def tagged_xml(text: str, tools: ToolSchemas) -> str:
    """Qwen 3.5 and Qwen3-Coder: <function=NAME><parameter=KEY>VALUE</parameter></function>."""
    return _markup(text, tools, _XML, padding="\n")


def tagged_keys(text: str, tools: ToolSchemas) -> str:
    """GLM: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>."""
    return _markup(text, tools, _KEYED, padding="")


def bare_json(text: str, tools: ToolSchemas) -> str:
    """Llama 3: the whole reply is {"name": NAME, "parameters": {...}}."""
    body = text.strip().removeprefix(PYTHON_TAG).strip()
    if not body.startswith("{"):
        return text
    value = _json(body)
    call = call_from_json(value)
    names = {tool["function"]["name"] for tool in tools}
    has_arguments = bool(_BARE_ARGUMENTS.search(body))
    if text.lstrip().startswith(PYTHON_TAG):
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


def bracketed(text: str, tools: ToolSchemas) -> str:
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


def harmony_messages(text: str, tools: ToolSchemas) -> str:
    """gpt-oss: a message to=functions.NAME, whose body is the arguments."""
    return harmony.read(text)[0]


def quote_tokens(text: str, tools: ToolSchemas) -> str:
    """Gemma 4: <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>."""

    def convert(call: re.Match[str]) -> str:
        name, brace, rest = call[1].strip().removeprefix("call:").partition("{")
        arguments = _quote_tokens_as_json(brace + rest)
        written = write_call(name.strip(), arguments)
        return written if call[2] else written.removesuffix(CLOSE)

    return _QUOTED_CALL.sub(convert, text)


def dsml(text: str, tools: ToolSchemas) -> str:
    """DeepSeek V4: `invoke` and `parameter` tags, which say whether a value is a string."""

    def convert(call: re.Match[str]) -> str:
        found = _DSML_ARGUMENT.findall(call[2])
        arguments = {
            key: value if is_string == "true" else _json(value)
            for key, is_string, value, _ in found
        }
        written = write_call(call[1], arguments)
        is_whole = call[3] and all(closing for *_, closing in found)
        return written if is_whole else written.removesuffix(CLOSE)

    return _DSML_CALL.sub(convert, _DSML_BLOCK.sub("", text))


DIALECTS: tuple[Dialect, ...] = (
    tagged_json,
    tagged_xml,
    tagged_keys,
    bare_json,
    bracketed,
    harmony_messages,
    quote_tokens,
    dsml,
)
"""A template gets the first of these that reads back a call that the template wrote."""


def _quote_tokens_as_json(text: str) -> str:
    pieces = text.split(_QUOTE)
    pieces[1::2] = (json.dumps(string) for string in pieces[1::2])
    # Strings may also be written as JSON, as those inside a constrained call's tuples are.
    pieces = re.split(f"({JSON_STRING})", "".join(pieces), flags=re.DOTALL)
    pieces[::2] = map(_with_quoted_keys, pieces[::2])
    return "".join(pieces)


def _with_quoted_keys(structure: str) -> str:
    # Gemma 4's first template wrote null as Python does.
    structure = re.sub(r"\bNone\b(?!:)", "null", structure)
    return _BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", structure)


def _next_marker(text: str, start: int) -> int:
    found = text.find(_MARKER, start)
    return len(text) if found < 0 else found


def _bracketed_calls(body: str, tools: ToolSchemas) -> str | None:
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


def _markup(text: str, tools: ToolSchemas, markup: Markup, padding: str) -> str:
    """`padding` is what the format writes on either side of a value."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    pieces = []
    position = 0
    for call in markup.find_calls(text):
        parameters = schemas.get(call.name, {})
        arguments = {
            key: _typed(value.removeprefix(padding).removesuffix(padding), key, parameters)
            for key, value in call.arguments.items()
        }
        pieces += [text[position : call.start], write_call(call.name, arguments)]
        position = call.end
    return "".join(pieces) + text[position:]


def _typed(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """An argument's value. Markup has no quotes, so only the schema tells 7 from "7"."""
    properties = (member.get("properties", {}) for member in alternatives(parameters, parameters))
    listing = (schemas for schemas in properties if isinstance(schemas, Mapping) and key in schemas)
    members = alternatives(next(listing, {}).get(key), parameters)
    types = [member.get("type") for member in members]
    if "null" in types and text in ("null", "None"):
        return None
    choices = [member.get("enum") for member in members if member.get("type") == "string"]
    is_a_choice = any(not isinstance(texts, list) or text in texts for texts in choices)
    if is_a_choice or len(choices) == len(members):
        return text
    return text == "True" if "boolean" in types and text in ("True", "False") else _json(text)


def _json(text: str) -> Any:
    """The value, or the text itself if it is not JSON."""
    try:
        return read_json(text)
    except ValueError:
        return text
