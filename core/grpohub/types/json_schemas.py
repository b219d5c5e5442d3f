"""Telling the strings that a JSON schema allows from its other values."""

from collections.abc import Iterator, Mapping
from typing import Any

JsonSchema = Mapping[str, Any]

ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
"""The keywords that limit no value."""
MAX_DEPTH = 8
"""References and unions are followed this deep, which also ends a cycle of them."""


def alternatives(schema: Any, root: JsonSchema, depth: int = MAX_DEPTH) -> Iterator[JsonSchema]:
    """The schema as a union, in which each member allows only strings or says its other type.

    A member that has no type allows any value, or has keywords that this does not take apart.
    """
    if not isinstance(schema, Mapping):
        yield {}
        return
    keyword = next((key for key in ("$ref", "anyOf", "oneOf") if key in schema), None)
    if keyword and depth:
        others = {key: value for key, value in schema.items() if key != keyword}
        members = [_resolved(schema[keyword], root)] if keyword == "$ref" else schema[keyword]
        for member in members:
            merged = others | member if isinstance(member, dict) else others
            yield from alternatives(merged, root, depth - 1)
    elif "enum" in schema or "const" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        if texts := [value for value in values if isinstance(value, str)]:
            yield {"type": "string", "enum": texts}
        if None in values:
            yield {"type": "null"}
        if rest := [value for value in values if not isinstance(value, str | None)]:
            yield {"enum": rest}
    elif isinstance(schema.get("type"), list):
        yield from ({**schema, "type": name} for name in schema["type"])
    else:
        yield schema


def _resolved(reference: str, root: JsonSchema) -> Any:
    """What a pointer such as `#/$defs/Place` points to. Any other reference stays as it is."""
    start, *path = reference.split("/")
    target: Any = root if start == "#" else None
    for key in path:
        target = target.get(key) if isinstance(target, Mapping) else None
    return {"$ref": reference} if target is None else target
