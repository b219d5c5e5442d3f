"""The grammar of a JSON value with a given schema.

llguidance compiles any schema by itself. But the release that vLLM pins allows `\\u` only for
control characters, so a model that means to write `\\u00fc` is led to `\\u0000`. Objects, arrays
and plain strings are therefore written out here, and other schemas are left to llguidance.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from grpohub.chat.grammars.lark import NOTHING, Lark, Pattern, Piece, Rule, literal
from grpohub.types.json_schemas import ANNOTATIONS, JsonSchema, alternatives

_HEX = "[0-9a-fA-F]"
_CHARACTER = (
    rf'[^"\\\x00-\x1f\x7f]|\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
"""One character of a string. A surrogate comes only in a pair."""
_ANY_TYPE = {"type": ["object", "array", "string", "number", "boolean", "null"]}
# Free whitespace would let a model fill its reply with it.
_COMMA = ", ?"
_COLON = ": ?"
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": _COMMA,
    "key_separator": _COLON,
    "coerce_one_of": True,
}


def fixed_keys(schema: JsonSchema) -> Mapping[str, Any] | None:
    """The schema of each key, if an object needs no others than those that it lists."""
    keywords = schema.keys() - ANNOTATIONS - {"type", "required", "additionalProperties"}
    if not keywords <= {"properties"} or schema.get("additionalProperties", False) is not False:
        return None
    properties = schema.get("properties", {})
    return {**properties, **dict.fromkeys(schema.get("required", ()), True), **properties}


def in_order(
    lark: Lark, pairs: Mapping[str, Rule], required: Collection[str], between: Piece
) -> list[Rule]:
    """For each pair that can come first, that pair followed by the later ones."""
    starts: list[Rule] = []
    later = NOTHING
    for key, pair in reversed(list(pairs.items())):
        if key in required:
            starts.clear()
        starts.append(lark.sequence(pair, later))
        then = lark.sequence(between, pair) if key in required else lark.optional(between, pair)
        later = lark.sequence(then, later)
    return starts


class JsonValues:
    """Writes the rules for `root` and for its parts. Raises `ValueError` if there is none."""

    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root
        self._rules: dict[str, Rule] = {}
        self._comma = lark.sequence(Pattern(f"/{_COMMA}/"))
        self._colon = lark.sequence(Pattern(f"/{_COLON}/"))

    def rule(self, schema: Any) -> Rule:
        key = json.dumps(schema)
        if key not in self._rules:
            # The rule has its name first, because a schema may refer to itself.
            self._rules[key] = self._lark.declare()
            members = map(self._member, alternatives(schema, self._root))
            self._lark.define(self._rules[key], self._lark.choice(members))
        return self._rules[key]

    def _member(self, schema: JsonSchema) -> Rule:
        kind = schema.get("type")
        keywords = schema.keys() - ANNOTATIONS - {"type"}
        if kind is None and not keywords:
            return self.rule(_ANY_TYPE)
        if kind == "string" and keywords <= {"minLength", "maxLength"}:
            count = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
            return self._lark.sequence(Pattern(f'/"({_CHARACTER}){count}"/'))
        if kind == "array" and keywords <= {"items", "minItems", "maxItems"}:
            item = self.rule(schema.get("items", True))
            return self._list("[]", item, schema.get("minItems", 0), schema.get("maxItems"))
        if kind == "object" and (rule := self._object(schema, keywords)):
            return rule
        return self._lark.json(self._standing_alone(schema) | {"x-guidance": _OPTIONS})

    def _object(self, schema: JsonSchema, keywords: set[str]) -> Rule | None:
        lark = self._lark
        values = schema.get("additionalProperties", True)
        lists_no_keys = not schema.get("properties") and not schema.get("required")
        is_plain = keywords <= {"additionalProperties", "properties", "required"}
        if is_plain and lists_no_keys and values is not False:
            pair = lark.sequence(self.rule({"type": "string"}), self._colon, self.rule(values))
            return self._list("{}", pair, 0, None)
        if (keys := fixed_keys(schema)) is None:
            return None
        pairs = {
            key: lark.sequence(_json_text(key), self._colon, self.rule(value))
            for key, value in keys.items()
        }
        required = schema.get("required", ())
        starts = in_order(lark, pairs, required, self._comma)
        return self._within("{}", starts if required else [*starts, NOTHING])

    def _list(self, brackets: str, item: Rule, least: int, most: int | None) -> Rule:
        bodies = [] if least else [NOTHING]
        if most != 0:
            count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            later = Rule(self._lark.sequence(self._comma, item).expression + count)
            bodies.append(item if most == 1 else self._lark.sequence(item, later))
        return self._within(brackets, bodies)

    def _within(self, brackets: str, bodies: list[Rule]) -> Rule:
        lark = self._lark
        return lark.choice(lark.sequence(brackets[0], body, brackets[1]) for body in bodies)

    def _standing_alone(self, schema: JsonSchema) -> dict[str, Any]:
        """A part of the root as a schema of its own, whose references point into the root."""
        if '"$ref"' not in json.dumps(schema):
            return dict(schema)
        source = json.dumps({**schema, "$defs": {"root": self._root}})
        return json.loads(source.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _json_text(text: str) -> Pattern:
    return literal(json.dumps(text, ensure_ascii=False))
