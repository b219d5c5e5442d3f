"""Finding tool calls whose arguments stand between tags, unquoted and unescaped.

A value may itself hold tags. A closing tag therefore counts only where the format goes on behind
it, and a whole call inside a value is text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grpohub.types.tool_calls import CLOSE, OPEN


class MarkupCall(NamedTuple):
    start: int
    end: int
    name: str
    arguments: dict[str, str]


class Markup:
    """One format, given as patterns. `function` and `key` each capture a name."""

    def __init__(self, function: str, key: str, value_end: str, function_end: str) -> None:
        call_end = rf"\s*+{function_end}\s*+{CLOSE}"
        self._value_end = value_end
        self._start = re.compile(rf"{OPEN}\s*+{function}\s*+(?:{key}|{call_end})")
        self._next_key = re.compile(rf"{value_end}\s*+{key}")
        self._tags = re.compile(
            rf"(?P<start>{self._start.pattern})|(?P<end>{value_end}{call_end})"
            rf"|{self._next_key.pattern}"
        )

    def find_calls(self, text: str) -> Iterator[MarkupCall]:
        """The well-formed calls, in linear time."""
        tags = list(self._tags.finditer(text))
        partners = _partners(tags)
        index = 0
        while index < len(tags):
            first = tags[index]
            if first["start"] and first[0].endswith(CLOSE):
                yield MarkupCall(first.start(), first.end(), self._names(first)[0], {})
            elif first["start"]:
                last = partners.get(index) or self._end_if_unbalanced(text, tags, index)
                if tags[last]["end"]:
                    last = _last_end(tags, last)
                    arguments = self._arguments(text, tags, index, last, partners)
                    name = self._names(first)[0]
                    yield MarkupCall(first.start(), tags[last].end(), name, arguments)
                index = last
            index += 1

    def _names(self, start: re.Match[str]) -> tuple[str, ...]:
        """The function's name and its first key."""
        found = self._start.match(start[0])
        assert found is not None
        return found.groups()

    def _end_if_unbalanced(self, text: str, tags: list[re.Match[str]], first: int) -> int:
        """The tag that ends a call whose value opens another, or the last tag of a broken call."""
        for index in range(first + 1, len(tags)):
            if tags[index]["end"]:
                return index
            before = text[tags[index - 1].end() : tags[index].start()]
            if tags[index]["start"] and (CLOSE in before or self._value_end in before):
                return index - 1
        return len(tags) - 1

    def _arguments(
        self, text: str, tags: list[re.Match[str]], first: int, last: int, partners: dict[int, int]
    ) -> dict[str, str]:
        arguments: dict[str, str] = {}
        key = self._names(tags[first])[1]
        value_start = tags[first].end()
        index = first + 1
        while index < last:
            tag = tags[index]
            following = self._next_key.match(tag[0])
            if following and following[1] != key and following[1] not in arguments:
                arguments[key] = text[value_start : tag.start()]
                key = following[1]
                value_start = tag.end()
            holds_whole_call = partners.get(index, last) < last
            index = partners[index] + 1 if holds_whole_call else index + 1
        arguments[key] = text[value_start : tags[last].start()]
        return arguments


def _partners(tags: list[re.Match[str]]) -> dict[int, int]:
    """The index of each start's end, matched as brackets are."""
    partners = {}
    opened = []
    for index, tag in enumerate(tags):
        if tag["start"] and not tag[0].endswith(CLOSE):
            opened.append(index)
        elif tag["end"] and opened:
            partners[opened.pop()] = index
    return partners


def _last_end(tags: list[re.Match[str]], end: int) -> int:
    """An end with no start of its own shows that the end before it was part of a value."""
    for index in range(end + 1, len(tags)):
        if tags[index]["start"]:
            break
        if tags[index]["end"]:
            end = index
    return end
