"""Parsers from each model family's tool-call format to the form that a `ToolEnv` takes.

What cannot be read is left in tags as it is, so that the model is told of its mistake.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pydantic_core

from grpohub.api.tool_calls import CLOSE, LONGEST_CALL, OPEN, write_call

Schemas = Sequence[Mapping[str, Any]]
Dialect = Callable[[str, Schemas], str]

MAX_ARGUMENTS = 64

_BLOCK = re.compile(f"{OPEN}((?:(?!{OPEN}).)*?){CLOSE}", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEYED_FUNCTION = re.compile(r"\s*([\w.-]+)\s*(<arg_key>.*)?", re.DOTALL)
_KEYED_PARAMETER = re.compile(
    r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL
)


def tagged_json(text: str, tools: Schemas) -> str:
    """Qwen 2.5 and 3, Hermes, and the prompted format: the form itself."""
    return text


def tagged_xml(text: str, tools: Schemas) -> str:
    """Qwen 3.5 and Qwen3-Coder: <function=NAME><parameter=KEY>VALUE</parameter></function>."""
    return _markup(text, tools, _XML_FUNCTION, _XML_PARAMETER)


def tagged_keys(text: str, tools: Schemas) -> str:
    """GLM: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>."""
    return _markup(text, tools, _KEYED_FUNCTION, _KEYED_PARAMETER)


def bare_json(text: str, tools: Schemas) -> str:
    """Llama 3: the whole reply is {"name": NAME, "parameters": {...}}."""
    body = text.strip().removeprefix("<|python_tag|>")
    if not re.match(r'\{\s*"(name|type)"', body):
        return text
    match _json(body):
        case {"name": str() as name, "parameters": arguments}:
            return write_call(name, arguments)
    return f"{OPEN}{body}{CLOSE}"


def bracketed(text: str, tools: Schemas) -> str:
    """Mistral: [TOOL_CALLS]NAME[ARGS]{...}, or [TOOL_CALLS] and a JSON list of calls."""
    content, *bodies = text.split("[TOOL_CALLS]")
    for body in bodies:
        name, marked, arguments = body.partition("[ARGS]")
        name = name.partition("[CALL_ID]")[0].strip()
        calls = [{"name": name, "arguments": _json(arguments)}] if marked else _json(body)
        if isinstance(calls, list) and calls and all(isinstance(call, dict) for call in calls):
            content += "".join(write_call(c.get("name"), c.get("arguments", {})) for c in calls)
        else:
            content += f"{OPEN}{body}{CLOSE}"
    return content


DIALECTS: tuple[Dialect, ...] = (tagged_json, tagged_xml, tagged_keys, bare_json, bracketed)


def _markup(
    text: str, tools: Schemas, function: re.Pattern[str], parameter: re.Pattern[str]
) -> str:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}

    def translate(block: re.Match[str]) -> str:
        # The patterns are quadratic in tags that are opened and never closed.
        opened = block[1].count("<parameter=") + block[1].count("<arg_key>")
        found = (
            len(block[1]) <= LONGEST_CALL
            and opened <= MAX_ARGUMENTS
            and function.fullmatch(block[1])
        )
        if not found or parameter.sub("", found[2] or "").strip():
            return block[0]
        properties = schemas.get(found[1], {}).get("properties", {})
        pairs = parameter.findall(found[2] or "")
        return write_call(found[1], {k: _typed(v, properties.get(k, {})) for k, v in pairs})

    return _BLOCK.sub(translate, text)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """An argument's value. Markup has no quotes, so only the schema tells 7 from "7"."""
    types = [option.get("type") for option in schema.get("anyOf", [schema])]
    if "null" in types and text in ("null", "None"):
        return None
    return text if "string" in types else _json(text)


def _json(text: str) -> Any:
    """The value, or the text itself if it is not JSON."""
    try:
        return pydantic_core.from_json(text.encode(), allow_inf_nan=False)
    except ValueError:
        return text
