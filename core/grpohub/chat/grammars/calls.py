"""The grammar of one tool call, from its name through its arguments."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from grpohub.chat.grammars.call_syntax import CallSyntax, PairSyntax
from grpohub.chat.grammars.lark import NOTHING, Lark, Pattern, Rule, literal, text_without
from grpohub.types.json_schemas import ANNOTATIONS, JsonSchema, alternatives

ANY_OBJECT: JsonSchema = {"type": "object", "additionalProperties": True}

_OPENING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}
"""With these, an object may have other keys than its `properties`."""
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"\d{{4}}-({_DAY})|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*\.[a-zA-Z]{2,}",
}
"""llguidance knows formats only for strings that are written as JSON."""


def call_rule(lark: Lark, syntax: CallSyntax, name: str, parameters: JsonSchema) -> Rule:
    """Raises `ValueError` for parameters that the syntax cannot hold to."""
    if syntax.pairs is not None:
        return _call_with_pairs(lark, syntax, syntax.pairs, name, parameters)
    arguments = lark.json(_closed(parameters))
    if syntax.opening_tag:
        return lark.sequence(literal(name), syntax.after_name, arguments, syntax.after_arguments)
    # An answer in JSON starts as this call does, so the lexer must cut both at the same places.
    head = _JSON_TOKEN.findall(syntax.start + name + syntax.after_name)
    tokens = [lark.sequence(literal(token)) for token in head]
    return lark.sequence(*tokens, arguments, syntax.after_arguments)


def _closed(parameters: JsonSchema) -> JsonSchema:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    if parameters.keys() & _OPENING_KEYWORDS:
        return parameters
    required = dict.fromkeys(parameters.get("required", ()), True)
    properties = parameters.get("properties", {})
    properties = {**properties, **required, **properties}
    return {"additionalProperties": False, **parameters, "type": "object", "properties": properties}


def _call_with_pairs(
    lark: Lark, syntax: CallSyntax, pairs: PairSyntax, name: str, parameters: JsonSchema
) -> Rule:
    def pair(key: Pattern, schema: Any) -> Rule:
        return lark.sequence(key, _value_rule(lark, syntax, pairs, schema, parameters))

    schema, *others = map(_closed, alternatives(parameters, parameters))
    required = schema.get("required", ())
    if parameters == ANY_OBJECT:
        any_pair = pair(Pattern("/[a-zA-Z0-9_.-]+/"), {})
        arguments = [lark.sequence(any_pair, lark.repeated(pairs.between, any_pair))]
    elif others or schema.get("additionalProperties") is not False:
        raise ValueError("this model's tool format needs the arguments to be a fixed set of keys")
    else:
        keys = sorted(schema["properties"]) if pairs.sorts_keys else schema["properties"]
        rules = {key: pair(literal(key), schema["properties"][key]) for key in keys}
        arguments = _in_order(lark, rules, required, pairs.between)
    calls = [
        lark.sequence(literal(name), syntax.after_name, rule, syntax.after_arguments)
        for rule in arguments
    ]
    if not required:
        calls.append(lark.sequence(literal(name), pairs.after_bare_name))
    return lark.choice(calls)


def _in_order(lark: Lark, pairs: Mapping[str, Rule], required: Any, between: str) -> list[Rule]:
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


def _value_rule(
    lark: Lark, syntax: CallSyntax, pairs: PairSyntax, schema: Any, root: JsonSchema
) -> Rule:
    """What follows a key: a string as it is, or any other value as JSON."""
    before_text, after_text = pairs.around_text
    before_json, after_json = pairs.around_json
    closing_tag = after_text.strip().partition(">")
    plain = text_without([closing_tag[0] + closing_tag[1], syntax.opening_tag])
    members = list(alternatives(schema, root))
    rules = []
    for member in members:
        if member.get("type") == "string" or member.keys() <= ANNOTATIONS:
            text = " & ".join(f"({p.expression})" for p in [plain, *_string_patterns(member)])
            rules.append(lark.sequence(before_text, lark.sequence(Pattern(text), after_text)))
    if others := [member for member in members if member.get("type") != "string"]:
        value = lark.json(_standing_alone({"anyOf": others}, root))
        rules.append(lark.sequence(before_json, value, after_json))
    return lark.choice(rules)


def _string_patterns(schema: JsonSchema) -> list[Pattern]:
    if "enum" in schema:
        return [Pattern(" | ".join(literal(text).expression for text in schema["enum"]))]
    regexes = []
    if schema.keys() & {"minLength", "maxLength"}:
        regexes.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere, and a terminal matches the whole text.
        before = "" if pattern.startswith("^") else "(?s:.*)"
        is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        regexes.append(f"{before}({body}){'' if is_anchored else '(?s:.*)'}")
    if name := schema.get("format"):
        if name not in _STRING_FORMATS:
            raise ValueError(f"this model's tool format cannot hold a string to `{name}`")
        regexes.append(_STRING_FORMATS[name])
    return [Pattern(f"/{llguidance.regex_to_lark(regex, 'dw')}/") for regex in regexes]


def _standing_alone(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """A part of `root` as a schema of its own, whose references still point into `root`."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    source = json.dumps({**schema, "$defs": {"root": root}})
    return json.loads(source.replace('"$ref": "#', '"$ref": "#/$defs/root'))
