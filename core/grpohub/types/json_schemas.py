"""Telling the strings that a JSON schema allows from its other values."""

from collections.abc import Iterator, Mapping
from typing import Any

JsonSchema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "discriminator"}
    | {"$schema", "$comment", "$defs", "definitions"}
)
"""The keywords that limit no value."""
MAX_DEPTH = 8
"""References and unions are followed this deep, which also ends a cycle of them."""


def alternatives(schema: Any, root: JsonSchema, depth: int = MAX_DEPTH) -> Iterator[JsonSchema]:
    """The schema as a union, in which each member allows only strings or says its other type.

    A member that has no type allows any value, or has keywords that this does not take apart.
    """
    if not isinstance(schema, Mapping):
        yield from [] if schema is False else [{}]
        return
    keyword = next((key for key in ("$ref", "anyOf", "oneOf") if key in schema), None)
    if keyword and depth:
        others = {key: value for key, value in schema.items() if key != keyword}
        members = [_resolved(schema[keyword], root)] if keyword == "$ref" else schema[keyword]
        members = [{} if member is True else member for member in members if member is not False]
        if not all(_can_merge(others, member) for member in members):
            yield schema
            return
        for member in members:
            yield from alternatives(others | member, root, depth - 1)
    elif schema.keys() - ANNOTATIONS - {"type"} in ({"enum"}, {"const"}):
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


def _can_merge(schema: JsonSchema, other: Any) -> bool:
    """Whether their keywords together allow what both schemas allow, and no more."""
    if not isinstance(other, Mapping):
        return False
    has_same_type = "type" not in schema or other.get("type", schema["type"]) == schema["type"]
    is_about_keys = bool(schema.keys() & {"properties", "additionalProperties"})
    shared = (schema.keys() & other.keys()) - ANNOTATIONS - {"type"}
    return has_same_type and not is_about_keys and not shared


def _resolved(reference: str, root: JsonSchema) -> Any:
    """What a pointer such as `#/$defs/Place` points to. Any other reference stays as it is."""
    start, *path = reference.split("/")
    target: Any = root if start == "#" else None
    for key in path:
        target = target.get(key) if isinstance(target, Mapping) else None
    return {"$ref": reference} if target is None else target
