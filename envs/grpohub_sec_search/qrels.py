"""Relevance judgements in a delimited file, with or without a title and a header."""

import csv
import itertools
import re
from collections.abc import Container, Iterator
from pathlib import Path

import pydantic

import grpohub as gh

COLUMNS = ("query-id", "corpus-id", "score")
DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
TITLE_LINES = 50

_SCORE = pydantic.TypeAdapter(pydantic.FiniteFloat)


def read(path: Path, queries: Container[str]) -> Iterator[tuple[int, str, list[str]]]:
    """The line, query and chunk of each judgement with a score above 0."""
    first_line, delimiter = _find_table(path, queries)
    places: list[int] = []  # These come from a header. Without one, there are just three columns.
    for line, text in gh.read_lines(path):
        if line < first_line:
            continue
        try:
            cells = _cells(text, delimiter)
            if _is_header(cells):
                names = _names(cells)
                places = [names.index(name) for name in COLUMNS] if "score" in names else []
                continue
            if not any(cells):
                continue
            query, chunk, score = [cells[n] for n in places] or filter(None, cells)
            relevant = _SCORE.validate_python(score) > 0
        except (ValueError, IndexError, csv.Error):
            raise gh.UsageError(
                f"{path}, line {line}: expected query-id, corpus-id and a number, separated by "
                f"{DELIMITERS[delimiter]}, but found {text[:80]!r}."
            ) from None
        if relevant:
            yield line, query, [chunk]


def _find_table(path: Path, queries: Container[str]) -> tuple[int, str]:
    """The first line that is a header or a judgement, and its delimiter. A title may precede it."""
    readings = [
        (line, delimiter, _cells(text[:10_000], delimiter))
        for line, text in itertools.islice(gh.read_lines(path), TITLE_LINES)
        for delimiter in DELIMITERS
    ]
    for line, delimiter, cells in readings:
        filled = list(filter(None, cells))
        names_query = len(filled) > 1 and filled[0] in queries
        # A title may have three words and end in a year, so spaces alone do not make a judgement.
        has_score = len(filled) == len(COLUMNS) and delimiter != " " and _is_number(filled[-1])
        is_judgement = has_score or (names_query and (delimiter != " " or _is_number(filled[-1])))
        has_later_header = any(_is_header(later) for n, _, later in readings if n > line)
        if _is_header(cells) or (is_judgement and (names_query or not has_later_header)):
            return line, delimiter
    return 1, "\t"


def _cells(text: str, delimiter: str) -> list[str]:
    # Files that were joined may each start with a byte-order mark.
    rows = csv.reader([text.removeprefix("\ufeff")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _names(cells: list[str]) -> list[str]:
    return [re.sub("[_ ]", "-", cell.lower()) for cell in cells]


def _is_header(cells: list[str]) -> bool:
    return set(_names(cells)) >= set(COLUMNS[:2])


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+(\.\d*)?", text))
