"""The grammar of one tool call, from its name through its arguments."""

import re
from typing import Any

import llguidance

from grpohub.chat.grammars.call_syntax import CallSyntax, PairSyntax
from grpohub.chat.grammars.json_values import JsonValues, fixed_keys, in_order
from grpohub.chat.grammars.lark import Lark, Pattern, Rule, literal, text_without
from grpohub.types.json_schemas import ANNOTATIONS, JsonSchema, alternatives

ANY_OBJECT: JsonSchema = {"type": "object", "additionalProperties": True}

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
    parameters = {"type": "object", **parameters}
    if fixed_keys(parameters) is not None:
        # A function that lists no arguments takes none.
        parameters["additionalProperties"] = False
    if syntax.pairs is not None:
        return _call_with_pairs(lark, syntax, syntax.pairs, name, parameters)
    arguments = JsonValues(lark, parameters).rule(parameters)
    if syntax.opening_tag:
        return lark.sequence(literal(name), syntax.after_name, arguments, syntax.after_arguments)
    # An answer in JSON starts as this call does, so the lexer must cut both at the same places.
    head = _JSON_TOKEN.findall(syntax.start + name + syntax.after_name)
    tokens = [lark.sequence(literal(token)) for token in head]
    return lark.sequence(*tokens, arguments, syntax.after_arguments)


def _call_with_pairs(
    lark: Lark, syntax: CallSyntax, pairs: PairSyntax, name: str, parameters: JsonSchema
) -> Rule:
    def pair(key: Pattern, schema: Any) -> Rule:
        return lark.sequence(key, _value_rule(lark, syntax, pairs, schema, parameters))

    schema, *others = alternatives(parameters, parameters)
    properties = fixed_keys(schema)
    required = schema.get("required", ())
    if parameters == ANY_OBJECT:
        any_pair = pair(Pattern("/[a-zA-Z0-9_.-]+/"), {})
        arguments = [lark.sequence(any_pair, lark.repeated(pairs.between, any_pair))]
    elif others or properties is None:
        raise ValueError("this model's tool format needs the arguments to be a fixed set of keys")
    else:
        keys = sorted(properties) if pairs.sorts_keys else properties
        rules = {key: pair(literal(key), properties[key]) for key in keys}
        arguments = in_order(lark, rules, required, pairs.between)
    calls = [
        lark.sequence(literal(name), syntax.after_name, rule, syntax.after_arguments)
        for rule in arguments
    ]
    if not required:
        calls.append(lark.sequence(literal(name), pairs.after_bare_name))
    return lark.choice(calls)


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
        value = JsonValues(lark, root).rule({"anyOf": others})
        rules.append(lark.sequence(before_json, value, after_json))
    return lark.choice(rules)


def _string_patterns(schema: JsonSchema) -> list[Pattern]:
    if combined := schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const"}:
        raise ValueError(f"this model's tool format cannot hold a string to `{min(combined)}`")
    choices = []
    if "enum" in schema:
        choices.append(Pattern(" | ".join(literal(text).expression for text in schema["enum"])))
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
    return choices + [Pattern(f"/{llguidance.regex_to_lark(regex, 'dw')}/") for regex in regexes]
