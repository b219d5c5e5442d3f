"""A large JSON file, read a row at a time: one list, or objects that follow each other."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.text_files import TextFile
from grpohub_dataset.values import JSON

_SPACE = re.compile(r"[ \t\n\r]*")


def can_stream(file: TextFile) -> bool:
    """Whether the whole file is valid, and has several rows in one of those two layouts."""
    try:
        return sum(1 for _ in streamed_values(file)) > 1
    except (ValueError, RecursionError, gh.UsageError):
        return False


def streamed_values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Each value with its place. Raises ValueError for a file in any other layout."""
    text = _Window(file.pieces())
    if text.skip("["):
        for number in itertools.count(1):
            yield f"{file.path}, item {number}", text.value()
            if not text.skip(","):
                break
        if not text.skip("]"):
            raise ValueError(f"the list in {file.path} has no end")
    else:
        while text.peek() == "{":
            yield f"{file.path}, line {text.line}", text.value()
    if text.peek():
        raise ValueError(f"{file.path} has more than its rows")


class _Window:
    """The part of a text that is being parsed."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""
        self._start = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is no white space. It is empty at the end of the text."""
        while True:
            space = _SPACE.match(self._text, self._start)
            assert space is not None
            self._advance(space.end())
            if self._start < len(self._text) or not self._extend():
                return self._text[self._start : self._start + 1]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._start += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._text, self._start)
            except ValueError:
                if len(self._text) - self._start > limits.MAX_LINE_CHARS or not self._extend():
                    raise
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._start, end)
        self._start = end

    def _extend(self) -> bool:
        piece = next(self._pieces, "")
        self._text = self._text[self._start :] + piece
        self._start = 0
        return bool(piece)
