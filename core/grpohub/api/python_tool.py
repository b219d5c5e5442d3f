"""The tool `python`, in which a programmatic environment's tools are functions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from grpohub.api.tool_schemas import Tool
from grpohub.errors import ToolError
from grpohub.types.content import Content, ContentPart, ImagePart, TextPart, to_content
from grpohub.types.images import Image

NAME = "python"

_INTRODUCTION = (
    "Run Python, and get what it prints. Variables last between calls. It has these functions:"
)
_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "object": "dict",
}


class _Arguments(pydantic.BaseModel, extra="forbid"):
    code: str


def python_tool(tools: Mapping[str, Tool]) -> Tool:
    """The tool `python`, whose description has the signature and docs of each of these tools."""
    lines = [_INTRODUCTION]
    for tool in tools.values():
        lines += _describe(tool)
    parameters = {
        "type": "object",
        "properties": {"code": {"type": "string"}},
        "required": ["code"],
        "additionalProperties": False,
    }
    function = {"name": NAME, "description": "\n".join(lines), "parameters": parameters}
    return Tool(_Arguments, {"type": "function", "function": function})


def named_arguments(tool: Tool, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call in Python, all by name, as a tool call in JSON has them."""
    name = tool.schema["function"]["name"]
    names = list(tool.schema["function"]["parameters"]["properties"])
    if len(positional) > len(names):
        raise ToolError(f"{name} takes at most {len(names)} arguments, but got {len(positional)}")
    given = dict(zip(names, positional, strict=False))
    if twice := sorted(given.keys() & named.keys()):
        raise ToolError(f"{name} got two values for {twice[0]!r}")
    return given | named


def label(index: int) -> str:
    """What the code gets in place of a picture, which the interpreter cannot hold."""
    return f"[picture {index + 1}]"


def output(text: str, images: Sequence[Image]) -> Content:
    """What the model sees of a run: its text, and then each picture that a function returned."""
    parts: list[ContentPart] = [TextPart(text)] if text else []
    for index, image in enumerate(images):
        parts += [TextPart(label(index)), ImagePart(image)]
    return to_content(parts) or "Done."


def _describe(tool: Tool) -> list[str]:
    function = tool.schema["function"]
    properties = function["parameters"]["properties"]
    arguments = (
        f"{name}: {_type(schema)}" + (f" = {schema['default']!r}" if "default" in schema else "")
        for name, schema in properties.items()
    )
    line = f"{function['name']}({', '.join(arguments)})"
    if tool.result_type:
        line += f" -> {tool.result_type}"
    if function["description"]:
        line += f": {function['description']}"
    notes = {name: schema.get("description") for name, schema in properties.items()}
    notes["Returns"] = tool.result_description
    types = function["parameters"].get("$defs", {})
    return [
        line,
        *(f"  {name}: {note}" for name, note in notes.items() if note),
        *(f"  {name} = {json.dumps(schema)}" for name, schema in types.items()),
    ]


def _type(schema: Any) -> str:
    if not isinstance(schema, Mapping):  # A schema may be `true`, and a tuple's items are a list.
        return "Any"
    if "enum" in schema or "const" in schema:
        return " | ".join(map(repr, schema.get("enum") or [schema["const"]]))
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if schema.get("type") == "array":
        return f"list[{_type(schema['items'])}]" if schema.get("items") else "list"
    return _TYPES.get(str(schema.get("type")), "Any")
