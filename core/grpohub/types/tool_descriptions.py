"""Tools' JSON schemas as text, in far fewer tokens than the schemas themselves."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from grpohub.types.tool_calls import EXAMPLE

ToolSchemas = Sequence[Mapping[str, Any]]
"""Tools in OpenAI's form."""

_DEFINITIONS = ("$defs", "definitions")
_IN_A_SIGNATURE = {"type", "enum", "anyOf", "$ref", "items"}
_IN_EVERY_TEMPLATE = {"type", "items", "properties", "required", "description"}
_FOR_PROGRAMS = {"title", "$schema", "$id", "$comment"}
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
}
"""Bounds are not worth a line in every prompt, because a call that breaks one is told so."""


def describe_tools(tools: ToolSchemas) -> str:
    """The prompted format: a line for each tool, and more for what its signature cannot say."""
    lines = [f"To call a tool, write {EXAMPLE}", "Tools:"]
    for tool in tools:
        function = tool["function"]
        parameters = function.get("parameters", {})
        properties = parameters.get("properties", {})
        lines.append(f"- {signature(function)}: {function.get('description', '')}")
        lines += [f"  {k}: {p['description']}" for k, p in properties.items() if "description" in p]
        lines += [f"  {line}" for line in _details(parameters, _IN_A_SIGNATURE)]
    return "\n".join(lines)


def can_describe(tool: Mapping[str, Any]) -> bool:
    """Whether a tool from outside has a name, and parameters that read as a JSON schema."""
    try:
        describe_tools([tool])
    except (AttributeError, KeyError, TypeError, RecursionError):
        return False
    return True


def with_details_in_description(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The tool for a template that shows only a schema's types, fields and descriptions."""
    function = tool["function"]
    details = _details(function.get("parameters", {}), _IN_EVERY_TEMPLATE)
    description = "\n".join([function.get("description", ""), *details])
    return {**tool, "function": {**function, "description": description}}


def _details(parameters: Mapping[str, Any], shown: Collection[str]) -> list[str]:
    """The schema of each argument that has other keywords than those shown, and of each type."""
    schemas = {}
    for name, schema in parameters.get("properties", {}).items():
        rest = {k: v for k, v in schema.items() if k not in ("description", "default")}
        if _has_other_keywords(rest, shown):
            schemas[name] = rest
    named = [item for key in _DEFINITIONS for item in parameters.get(key, {}).items()]
    return [f"{name} = {json.dumps(schema)}" for name, schema in (*schemas.items(), *named)]


def _has_other_keywords(schema: Any, shown: Collection[str]) -> bool:
    if not isinstance(schema, Mapping):
        return True
    others = set(schema).difference(shown, _FOR_PROGRAMS, _BOUNDS)
    if schema.get("type") == "string":  # Every format shows the choices of a string.
        others.discard("enum")
    if isinstance(schema.get("additionalProperties"), bool):
        others.discard("additionalProperties")
    inner = [*schema.get("anyOf", ()), *schema.get("properties", {}).values()]
    if "items" in schema:
        inner.append(schema["items"])
    return bool(others) or any(_has_other_keywords(item, shown) for item in inner)


def signature(function: Mapping[str, Any]) -> str:
    properties = function.get("parameters", {}).get("properties", {})
    arguments = (
        f"{name}: {_type(schema)}"
        + (f" = {json.dumps(schema['default'])}" if "default" in schema else "")
        for name, schema in properties.items()
    )
    return f"{function['name']}({', '.join(arguments)})"


def _type(schema: Any) -> str:
    if not isinstance(schema, Mapping):  # A schema may be `true`, and a tuple's items are a list.
        return "any"
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if schema.get("type") == "array":
        return f"list of {_type(schema.get('items', {}))}"
    return str(schema.get("type", "any"))
