"""The grammar of one tool call, from its name through its arguments."""

import re
from typing import Any

from grpohub.chat.grammars.call_syntax import CallSyntax, PairSyntax
from grpohub.chat.grammars.json_values import JsonValues, fixed_keys, in_order
from grpohub.chat.grammars.lark import Lark, Pattern, Rule, literal
from grpohub.chat.grammars.strings import BARE_KEY, bare_string
from grpohub.types.json_schemas import JsonSchema, alternatives

ANY_OBJECT: JsonSchema = {"type": "object", "additionalProperties": True}

_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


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
    values = JsonValues(lark, parameters, quote=pairs.around_text[1] if pairs.nests else "")

    def pair(key: Pattern, schema: Any) -> Rule:
        value = _value_rule(lark, syntax, pairs, alternatives(schema, parameters), values)
        return lark.sequence(key, value)

    members = alternatives(parameters, parameters)
    properties = fixed_keys(members[0]) if len(members) == 1 else None
    required = () if properties is None else members[0].get("required", ())
    if members == [ANY_OBJECT]:
        any_pair = pair(BARE_KEY, {})
        arguments = [lark.sequence(any_pair, lark.repeated(pairs.between, any_pair))]
    elif properties is None:
        raise ValueError("this model's tool format needs the arguments to be a fixed set of keys")
    else:
        keys = sorted(properties, key=str.lower) if pairs.sorts_keys else properties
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
    lark: Lark, syntax: CallSyntax, pairs: PairSyntax, members: list[JsonSchema], values: JsonValues
) -> Rule:
    """What follows a key: a string as it is, or any other value as JSON."""
    before_text, after_text = pairs.around_text
    before_json, after_json = pairs.around_json
    closing_tag = after_text.strip().partition(">")
    banned = [closing_tag[0] + closing_tag[1], syntax.opening_tag]
    rules = [
        lark.sequence(before_text, lark.sequence(*bare_string(lark, member, banned), after_text))
        for member in members
        if member.get("type") == "string" or not member
    ]
    if others := [member for member in members if member.get("type") != "string"]:
        # Some templates print a value as Python does, and their models have learned that.
        words = (
            word for member in others for word in _PYTHON_WORDS.get(member.get("type", ""), ())
        )
        spellings = [lark.sequence(literal(word)) for word in words if word in pairs.constants]
        value = lark.choice([values.rule({"anyOf": others}), *spellings])
        rules.append(lark.sequence(before_json, value, after_json))
    return lark.choice(rules)
