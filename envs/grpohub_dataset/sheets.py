"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpohub as gh
from grpohub_dataset.columns import ColumnNames, folded

DELIMITERS = ",;\t|"
HEADER_LINES = 50
LONGEST_CELL = 10_000_000
_QUOTING = 'put a cell that holds {!r} or " in double quotes, and write each " inside it twice'


def read_sheet(path: Path, wanted: ColumnNames) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    line, delimiter, header = _header(path, wanted)
    try:
        wanted.resolve(filter(None, header))
    except ValueError as error:
        raise gh.UsageError(f"{path}, line {line}: {error}.") from None
    width = max(place for place, name in enumerate(header) if name) + 1
    title = _title(header)
    with path.open(encoding="utf-8-sig") as file:
        lines = itertools.islice(file, line, None)
        skipped = line
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                start = line + 1
                line = skipped + rows.line_num
                cells = list(map(str.strip, cells))
                if any(cells[width:]):
                    raise gh.UsageError(
                        f"{path}, line {start}: more cells than the header has columns; "
                        f"{_QUOTING.format(delimiter)}."
                    )
                is_header = cells and folded(cells[0]) == title[0] and _title(cells) == title
                if delimiter == "\t" and any(map(_holds_rows, cells)):
                    line = start - 1
                    raise csv.Error("a quoted cell takes in whole rows")
                if any(cells) and not is_header:  # files that were joined repeat the header
                    pairs = itertools.zip_longest(header, cells, fillvalue="")
                    yield f"line {start}", {name: cell for name, cell in pairs if name}
        except csv.Error as error:
            advice = _QUOTING.format(delimiter)
            raise gh.UsageError(f"{path}, line {line + 1}: {error}; {advice}.") from None
        except UnicodeDecodeError:
            raise gh.UsageError(
                f"{path} is not UTF-8 text, after line {line}; save it as CSV UTF-8."
            ) from None


def _holds_rows(cell: str) -> bool:
    """Whether a stray quote made this cell swallow rows. Leading tabs are only indentation."""
    return "\n" in cell and all("\t" in line.lstrip("\t") for line in cell.split("\n")[1:])


def _title(cells: list[str]) -> list[str]:
    return [*map(folded, cells[:1]), *filter(None, map(folded, cells[1:]))]


def _header(path: Path, wanted: ColumnNames) -> tuple[int, str, list[str]]:
    """The last line, delimiter and cells of the first row that best matches the wanted columns."""
    names = {folded(name) for name in (wanted.prompt, wanted.answer) if name}
    first = dict(itertools.islice(gh.read_lines(path), HEADER_LINES))
    readings = []
    delimiters = "\t" + DELIMITERS if path.suffix.lower() == ".tsv" else DELIMITERS
    for start, mark in itertools.product(first, delimiters):
        lines = (first.get(n, "")[:100_000] + "\n" for n in range(start, start + HEADER_LINES))
        rows = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        if any(cells := [cell.strip() for cell in next(rows)]):
            readings.append((start + rows.line_num - 1, mark, cells))
    if not readings:
        raise gh.UsageError(f"{path} holds no tasks.")

    def fit(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        found = len(names & set(map(folded, reading[2])))
        filled = sum(map(bool, reading[2]))
        return found, not found and filled > 1, -reading[0], len(reading[2])

    return max(readings, key=fit)
