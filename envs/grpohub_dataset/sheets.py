"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.fields import folded
from grpohub_dataset.text_files import TextFile, format_of
from grpohub_dataset.values import Row

DELIMITERS = ",;\t|"
HEADER_LINES = 50
_QUOTING = 'put a cell that holds {!r} or " in double quotes, and write each " inside it twice'


class Header(NamedTuple):
    line: int
    """The number of its last line."""
    cells: list[str]
    delimiter: str = ""


def read_sheet(file: TextFile, wanted: ColumnNames) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARS))
    header = best_header(_possible_headers(file), wanted)
    if header is None:
        raise gh.UsageError(f"{file.path} holds no tasks.")
    lines = itertools.islice(file.lines(), header.line, None)
    records = _records(file.path, lines, header)
    advice = _QUOTING.format(header.delimiter)
    return rows_under(header, records, f"{file.path}, line", wanted, advice)


def best_header(candidates: Iterable[Header], wanted: ColumnNames) -> Header | None:
    """The first row that best matches the wanted columns, so that a title may come before it."""

    def fit(header: Header) -> tuple[int, bool, int, int]:
        match = wanted.header_match(header.cells)
        filled = sum(map(bool, header.cells))
        return match, not match and filled > 1, -header.line, len(header.cells)

    return max((header for header in candidates if any(header.cells)), key=fit, default=None)


def rows_under(
    header: Header,
    records: Iterable[tuple[int, list[str]]],
    place: str,
    wanted: ColumnNames,
    advice: str,
) -> Iterator[Row]:
    """Name each record's cells. `advice` is for a record with more cells than the header."""
    try:
        wanted.resolve(filter(None, header.cells))
    except ValueError as error:
        raise gh.UsageError(f"{place} {header.line}: {error}.") from None
    width = max(index for index, name in enumerate(header.cells) if name) + 1
    title = _title(header.cells)
    for number, cells in records:
        if any(cells[width:]):
            raise gh.UsageError(
                f"{place} {number}: more cells than the header has columns; {advice}."
            )
        # Files that were joined repeat the header.
        is_header = cells and folded(cells[0]) == title[0] and _title(cells) == title
        if any(cells) and not is_header:
            pairs = itertools.zip_longest(header.cells, cells, fillvalue="")
            yield f"{place} {number}", {name: cell for name, cell in pairs if name}


def _records(
    path: Path, lines: Iterator[tuple[int, str]], header: Header
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the number of its first line."""
    delimiter = header.delimiter
    is_one_column = len(header.cells) == 1 and delimiter == ","
    dialect = csv.reader([], delimiter=delimiter, skipinitialspace=True, strict=True).dialect
    later_lines = (text for _, text in lines)
    for number, line in lines:
        if is_one_column and not line.lstrip(" ").startswith('"'):
            # There is no other column for a comma to start.
            yield number, [line.strip()] if line.strip(", \t\n") else []
            continue
        # The reader takes further lines only while a quoted cell is open.
        record = itertools.chain([line], later_lines)
        try:
            cells = list(map(str.strip, next(csv.reader(record, dialect))))
            if delimiter == "\t" and any(map(_holds_rows, cells)):
                raise csv.Error("a quoted cell takes in whole rows")
        except csv.Error as error:
            advice = _QUOTING.format(delimiter)
            raise gh.UsageError(f"{path}, line {number}: {error}; {advice}.") from None
        yield number, cells


def _holds_rows(cell: str) -> bool:
    """Whether a stray quote made this cell swallow rows. Leading tabs are only indentation."""
    return "\n" in cell and all("\t" in line.lstrip("\t") for line in cell.split("\n")[1:])


def _title(cells: list[str]) -> list[str]:
    return [*map(folded, cells[:1]), *filter(None, map(folded, cells[1:]))]


def _possible_headers(file: TextFile) -> Iterator[Header]:
    """Each of the first lines that are not blank, read with each delimiter."""
    filled = ((number, line.rstrip("\n")) for number, line in file.lines() if line.strip())
    first = dict(itertools.islice(filled, HEADER_LINES))
    delimiters = "\t" + DELIMITERS if format_of(file.path) == ".tsv" else DELIMITERS
    for start, delimiter in itertools.product(first, delimiters):
        lines = (first.get(n, "")[:100_000] + "\n" for n in range(start, start + HEADER_LINES))
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(rows)]
        yield Header(start + rows.line_num - 1, cells, delimiter)
