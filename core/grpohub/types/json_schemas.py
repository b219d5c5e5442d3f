"""Reading a JSON schema as a union of simple ones. A malformed schema raises no error here."""

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

JsonSchema = Mapping[str, Any]

MAX_MEMBERS = 5000
"""References and unions are taken apart until this many schemas have been seen."""

_UNIONS = ("$ref", "anyOf", "oneOf", "allOf")
_CONSTRAINTS = frozenset(
    {*_UNIONS, "$dynamicRef", "$recursiveRef", "type", "enum", "const", "not", "if", "then", "else"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "pattern", "format"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"}
    | {"uniqueItems", "contains", "minContains", "maxContains"}
    | {"properties", "required", "additionalProperties", "unevaluatedProperties"}
    | {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
"""The standard takes every other keyword for a remark."""
_WITHOUT_EFFECT: tuple[tuple[str, Any], ...] = (
    ("properties", {}),
    ("required", []),
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)


def constraints(schema: JsonSchema) -> dict[str, Any]:
    """The schema with only those of its own keywords that limit a value."""
    known = (item for item in schema.items() if item[0] in _CONSTRAINTS)
    return dict(item for item in known if item not in _WITHOUT_EFFECT)


def alternatives(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """The schema as a union, in which each member allows only strings or says its other type.

    A member that has no type allows any value, or has keywords that this does not take apart.
    """
    members: list[JsonSchema] = []
    pending = [schema]
    seen = set()
    while pending:
        given = pending.pop()
        if given is False:
            continue
        member = constraints(given) if isinstance(given, Mapping) else {}
        # A union may contain itself, or reach one member in very many ways.
        key = json.dumps(member)
        if key in seen or member == {"not": {}}:
            continue
        seen.add(key)
        parts = _parts(member, root) if len(seen) < MAX_MEMBERS else None
        if parts is None:
            members += _by_type(member)
        else:
            pending += reversed(parts)
    return members


def _parts(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema] | None:
    """What a reference or a union stands for. None if it is neither, or has to stay whole."""
    keyword = next((key for key in _UNIONS if key in schema), None)
    if keyword is None:
        return None
    parts = [_resolved(schema[keyword], root)] if keyword == "$ref" else schema[keyword]
    if not isinstance(parts, list) or (keyword == "allOf" and len(parts) != 1):
        return None
    others = {key: value for key, value in schema.items() if key != keyword}
    parts = [{} if part is True else part for part in parts if part is not False]
    if not all(_can_merge(others, part) for part in parts):
        return None
    return [others | part for part in parts]


def _by_type(schema: JsonSchema) -> list[JsonSchema]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and len(schema.keys() - {"type"}) == 1:
        members: list[JsonSchema] = []
        if texts := [value for value in values if isinstance(value, str)]:
            members.append({"type": "string", "enum": texts})
        if None in values:
            members.append({"type": "null"})
        if rest := [value for value in values if not isinstance(value, str | None)]:
            members.append({"enum": rest})
        return members
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": name} for name in schema["type"]]
    return [schema]


def _can_merge(schema: JsonSchema, other: Any) -> bool:
    """Whether their keywords together allow what both schemas allow, and no more."""
    if not isinstance(other, Mapping):
        return False
    has_same_type = "type" not in schema or other.get("type", schema["type"]) == schema["type"]
    is_about_keys = bool(schema.keys() & {"properties", "additionalProperties"})
    shared = (schema.keys() & other.keys()) - {"type"}
    return has_same_type and not is_about_keys and not shared


def _resolved(reference: Any, root: JsonSchema) -> Any:
    """What a pointer such as `#/$defs/Place` points to. It is None for any other reference."""
    start, *path = urllib.parse.unquote(str(reference)).split("/")
    target: Any = root if start == "#" else None
    for key in path:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, Mapping) else None
    return target
