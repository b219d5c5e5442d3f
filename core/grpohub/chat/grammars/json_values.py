"""The grammar of a JSON value with a given schema.

llguidance compiles any schema by itself. But the release that vLLM pins allows `\\u` only for
control characters, so a model that means to write `\\u00fc` is led to `\\u0000`. Objects, arrays
and plain strings are therefore written out here, and other schemas are left to llguidance.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from grpohub.chat.grammars.lark import (
    NOTHING,
    Lark,
    Pattern,
    Piece,
    Rule,
    check_bounds,
    literal,
    repetition,
)
from grpohub.chat.grammars.strings import BARE_KEY, bare_string, without_unknown_format
from grpohub.types.json_schemas import JsonSchema, alternatives, constraints

_HEX = "[0-9a-fA-F]"
_CHARACTER = (
    rf'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
"""One character of a string. A surrogate comes only in a pair."""
_ANY_TYPE = {"type": ["object", "array", "string", "number", "boolean", "null"]}
# Models indent their JSON, but unlimited whitespace would let one fill its reply with it.
_SPACE = r"( |\n[ \t]{0,8})?"
_COMMA = f",{_SPACE}"
_COLON = ": ?"
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": _COMMA,
    "key_separator": _COLON,
    "coerce_one_of": True,
}


def fixed_keys(schema: JsonSchema) -> Mapping[str, Any] | None:
    """The schema of each key, if an object needs no others than those that it lists."""
    keywords = constraints(schema).keys() - {"type", "required", "additionalProperties"}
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

    def __init__(self, lark: Lark, root: JsonSchema, quote: str = "") -> None:
        """With a `quote`, strings stand unescaped between two, and keys are bare and sorted."""
        self._lark = lark
        self._root = root
        self._quote = quote
        self._rules: dict[str, Rule] = {}
        self._comma = lark.sequence(Pattern(f"/{_COMMA}/"))
        self._colon = lark.sequence(Pattern(f"/{_COLON}/"))

    def rule(self, schema: Any) -> Rule:
        key = json.dumps(constraints(schema) if isinstance(schema, Mapping) else schema)
        if key not in self._rules:
            # The rule has its name first, because a schema may refer to itself.
            self._rules[key] = self._lark.declare()
            members = map(self._member, alternatives(schema, self._root))
            self._lark.define(self._rules[key], self._lark.choice(members))
        return self._rules[key]

    def _member(self, schema: JsonSchema) -> Rule:
        schema = without_unknown_format(schema)
        kind = schema.get("type")
        keywords = schema.keys() - {"type"}
        if not schema:
            return self.rule(_ANY_TYPE)
        if kind == "string" and self._quote:
            text = bare_string(self._lark, schema, [self._quote])
            return self._lark.sequence(self._quote, *text, self._quote)
        if kind == "string" and keywords <= {"minLength", "maxLength"}:
            return self._string(schema.get("minLength", 0), schema.get("maxLength"))
        items = schema.get("items", True)
        is_tuple = isinstance(items, list)
        if kind == "array" and keywords <= {"items", "minItems", "maxItems"} and not is_tuple:
            bounds = (schema.get("minItems", 0), schema.get("maxItems"))
            return self._list("[]", self.rule(items), *bounds)
        if kind == "object" and (rule := self._object(schema, keywords)):
            return rule
        return self._lark.json(self._standing_alone(schema) | {"x-guidance": _OPTIONS})

    def _string(self, least: int, most: int | None) -> Rule:
        lark = self._lark
        plain = lark.sequence(Pattern(f'/"({_CHARACTER}){repetition(least, most)}"/'))
        first = lark.up_to_tag(Pattern(f'/"({_CHARACTER})*/'))
        if first is None or (least, most) != (0, None):
            return plain
        rest = lark.with_tags(Pattern(f"/({_CHARACTER})*/"))
        return lark.choice([plain, lark.sequence(first, *rest, literal('"'))])

    def _object(self, schema: JsonSchema, keywords: set[str]) -> Rule | None:
        lark = self._lark
        values = schema.get("additionalProperties", True)
        if keywords <= {"additionalProperties"} and values is not False:
            any_key = BARE_KEY if self._quote else self.rule({"type": "string"})
            return self._list("{}", lark.sequence(any_key, self._colon, self.rule(values)), 0, None)
        if (keys := fixed_keys(schema)) is None:
            return None
        write = literal if self._quote else _json_text
        pairs = {
            key: lark.sequence(write(key), self._colon, self.rule(keys[key]))
            for key in (sorted(keys, key=str.lower) if self._quote else keys)
        }
        required = schema.get("required", ())
        starts = in_order(lark, pairs, required, self._comma)
        return self._within("{}", starts if required else [*starts, NOTHING])

    def _list(self, brackets: str, item: Rule, least: int, most: int | None) -> Rule:
        check_bounds(least, most)
        bodies = [] if least else [NOTHING]
        if most != 0:
            count = repetition(max(least - 1, 0), None if most is None else most - 1)
            later = Rule(self._lark.sequence(self._comma, item).expression + count)
            bodies.append(item if most == 1 else self._lark.sequence(item, later))
        return self._within(brackets, bodies)

    def _within(self, brackets: str, bodies: list[Rule]) -> Rule:
        lark = self._lark
        opening = lark.sequence(Pattern(rf"/\{brackets[0]}{_SPACE}/"))
        closing = lark.sequence(Pattern(rf"/{_SPACE}\{brackets[1]}/"))
        return lark.choice(lark.sequence(opening, body, closing) for body in bodies)

    def _standing_alone(self, schema: JsonSchema) -> dict[str, Any]:
        """A part of the root as a schema of its own, whose references point into the root."""
        if '"$ref"' not in json.dumps(schema):
            return dict(schema)
        source = json.dumps({**schema, "$defs": {"root": self._root}})
        return json.loads(source.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _json_text(text: str) -> Pattern:
    return literal(json.dumps(text, ensure_ascii=False))
