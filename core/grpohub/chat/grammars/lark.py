"""Writing a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from grpohub.types.json_schemas import JsonSchema

MAX_GRAMMAR_CHARACTERS = 2_000_000
"""This bounds the time for which one request's schemas can hold up the event loop."""
_CHARACTERS_AROUND_A_RULE = len("r12345: \n")

# This is the complement of nothing. Behind a banned text, only an ending that takes any bytes, and
# not just UTF-8, lets llguidance see at once that the match has failed. Otherwise it panics, or
# runs out of fuel.
_ANY_BYTES = "(~/[a&&b]/)"


class Pattern(NamedTuple):
    """Ordinary text, which no control token matches."""

    expression: str


class Rule(NamedTuple):
    expression: str


Piece = str | Pattern | Rule
"""A string is the chat format's own markup, whose control tokens are matched by their ids."""

NOTHING = Rule("")


def literal(text: str) -> Pattern:
    return Pattern(json.dumps(text, ensure_ascii=False))


def text_without(texts: Iterable[str]) -> Pattern:
    """Any text that has none of these in it."""
    banned = " | ".join(literal(text).expression for text in sorted(set(texts)) if text)
    return Pattern(f"/(?s:.*)/ & ~(/(?s:.*)/ ({banned}) {_ANY_BYTES})" if banned else "/(?s:.*)/")


def check_bounds(least: int, most: int | None) -> None:
    bounds = [least] if most is None else [least, most]
    if any(type(bound) is not int for bound in bounds) or not 0 <= least <= bounds[-1]:
        raise ValueError(f"no length is at least {least!r} and at most {most!r}")


def repetition(least: int, most: int | None) -> str:
    """The suffix that repeats what stands before it."""
    check_bounds(least, most)
    return f"{{{least},{'' if most is None else most}}}"


def _without_prose(schema: JsonSchema) -> JsonSchema:
    return {key: value for key, value in schema.items() if key not in ("description", "examples")}


class ControlTokens:
    """The tokens that llguidance matches only by id, by their spellings."""

    def __init__(self, ids: Mapping[str, int], markup: Collection[str]) -> None:
        self.ids = ids
        self.in_text = [index for spelling, index in ids.items() if spelling not in markup]
        """Those that only look like a chat format's markup, as Gemma's `<b>` and `<div>` do."""
        longest_first = sorted(ids, key=len, reverse=True)
        spellings = "|".join(map(re.escape, longest_first))
        self._units = re.compile(f"{spellings or '(?!)'}|.", re.DOTALL)

    def split(self, markup: str) -> list[str]:
        """The control tokens and single characters that the markup is made of."""
        return self._units.findall(markup)

    def check_absent_from(self, schema: JsonSchema) -> None:
        """llguidance turns a spelling that a schema forces into the token, and then rejects it."""
        binding = json.loads(json.dumps(schema), object_hook=_without_prose)
        units = self.split(json.dumps(binding, ensure_ascii=False))
        if spelled := self.ids.keys() & units:
            raise ValueError(f"it spells the model's control token {min(spelled)}")

    def common_prefix(self, one: str, other: str) -> str:
        pairs = zip(self.split(one), self.split(other), strict=False)
        return "".join(unit for unit, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))


class Lark:
    """Collects the definitions of one grammar."""

    def __init__(self, controls: ControlTokens) -> None:
        self._controls = controls
        self._names: dict[tuple[str, str], str] = {}
        self._declared: dict[str, str] = {}
        self._characters = 0

    def sequence(self, *pieces: Piece) -> Rule:
        """The pieces in order.

        The lexer never backtracks, so free text would swallow the start of a tag behind it. Text
        that is not parted by a rule or a control token therefore becomes one terminal.
        """
        split = [part for piece in pieces for part in self._split(piece)]
        symbols = []
        for is_text, run in itertools.groupby(split, lambda part: isinstance(part, Pattern)):
            if is_text:
                symbols.append(self._name("T", " ".join(f"({p.expression})" for p in run)))
            else:
                symbols += [part.expression for part in run if part != NOTHING]
        return Rule(self._name("r", " ".join(symbols))) if symbols else NOTHING

    def choice(self, rules: Iterable[Rule]) -> Rule:
        expression = " | ".join(rule.expression for rule in rules)
        if not expression:
            raise ValueError("a schema allows no value")
        return Rule(self._name("r", expression))

    def optional(self, *pieces: Piece) -> Rule:
        return Rule(f"{self.sequence(*pieces).expression}?")

    def repeated(self, *pieces: Piece) -> Rule:
        return Rule(f"{self.sequence(*pieces).expression}*")

    def any_token(self, ids: Iterable[int]) -> Rule:
        return Rule(f"<[{','.join(map(str, sorted(ids)))}]>")

    def up_to_tag(self, text: Pattern) -> Rule | None:
        """The text and then a token such as `<b>`. It is None if the model has no such token."""
        ids = self._controls.in_text
        return self.sequence(text, self.any_token(ids)) if ids else None

    def with_tags(self, text: Pattern) -> list[Piece]:
        """Free text, which may have tokens such as `<b>` in it."""
        part = self.up_to_tag(text)
        return [self.repeated(part), text] if part else [text]

    def json(self, schema: JsonSchema) -> Rule:
        return Rule(self._name("r", f"%json {json.dumps(schema)}"))

    def declare(self) -> Rule:
        """A rule that can be used before `define` says what it is."""
        name = f"d{len(self._declared)}"
        self._declared[name] = ""
        return Rule(name)

    def define(self, declared: Rule, rule: Rule) -> None:
        self._declared[declared.expression] = rule.expression

    def source(self, start: Rule) -> str:
        named = {name: expression for (_, expression), name in self._names.items()}
        definitions = {"start": start.expression} | self._declared | named
        return "".join(f"{name}: {expression}\n" for name, expression in definitions.items())

    def _split(self, piece: Piece) -> list[Pattern | Rule]:
        if not isinstance(piece, str):
            return [piece]
        ids = self._controls.ids
        parts: list[Pattern | Rule] = []
        for are_controls, run in itertools.groupby(self._controls.split(piece), ids.__contains__):
            if are_controls:
                parts += [self.any_token([ids[spelling]]) for spelling in run]
            else:
                parts.append(literal("".join(run)))
        return parts

    def _name(self, prefix: str, expression: str) -> str:
        self._characters += len(expression) + _CHARACTERS_AROUND_A_RULE
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"its grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters")
        return self._names.setdefault((prefix, expression), f"{prefix}{len(self._names)}")
