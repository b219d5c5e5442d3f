"""Excel workbooks. Every cell becomes text, as in a CSV file."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.sheets import HEADER_LINES, Header, best_header, rows_under
from grpohub_dataset.split_names import choose_split
from grpohub_dataset.values import Row, first_line

EXCEL_ROWS = 1_048_576
EXCEL_DIGITS = 15

_PADDED_NUMBER = re.compile(r"(0+)(?:\.(0+))?%?")
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F])_")


def read_workbook(path: Path, wanted: ColumnNames, split: str) -> Iterator[Row]:
    try:
        import openpyxl
    except ImportError as error:
        raise gh.UsageError(
            f"reading {path} needs the extra grpohub[excel]; install that, or save it as .csv."
        ) from error
    try:
        _check_archive(path)
        # openpyxl warns of styles and extensions that it drops, which do not affect the values.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            yield from _rows(path, workbook, wanted, split)
    except gh.UsageError:
        raise
    except Exception as error:  # A damaged workbook fails in the ZIP, XML or openpyxl layer.
        raise gh.UsageError(f"cannot read {path} as a workbook: {first_line(error)}") from error


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        has_images = any(name.startswith("xl/media/image") for name in archive.namelist())
    if has_images:
        raise gh.UsageError(
            f"{path} has pictures pasted into it, which cannot be read. Save each as a file "
            "and give its path in a column `image`, or remove them."
        )
    if size > limits.MAX_WORKBOOK_BYTES:
        raise gh.UsageError(
            f"{path} expands to over {limits.MAX_WORKBOOK_BYTES:,} bytes; save it as .csv."
        )


def _rows(path: Path, workbook: Any, wanted: ColumnNames, split: str) -> Iterator[Row]:
    headers = {}
    for sheet in workbook.worksheets:
        filled = (Header(number, cells) for number, cells in _records(sheet) if any(cells))
        header = best_header(itertools.islice(filled, HEADER_LINES), wanted)
        if header is not None and sheet.sheet_state == "visible":
            headers[sheet.title] = header
    if not headers:
        raise gh.UsageError(f"{path} holds no tasks.")
    with_prompts = [name for name, header in headers.items() if wanted.prompt_match(header.cells)]
    name = choose_split(path, with_prompts or list(headers)[:1], split)
    header = headers[name]
    records = itertools.islice(_records(workbook[name]), header.line, None)
    place = f"{path}, sheet {name!r}, row"
    return rows_under(header, records, place, wanted, "give each column a name")


def _records(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    # Some programs record the wrong size for a sheet, which would cut it short.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > EXCEL_ROWS:
            raise ValueError(f"a sheet has over {EXCEL_ROWS:,} rows")
        yield number, list(map(_cell_text, cells))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # An error such as #DIV/0! is no answer.
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), str(value))
    return text.replace("\r\n", "\n").strip()


def _number_text(value: float, number_format: str) -> str:
    """The number with the zeros and percent sign that the cell shows, but never rounded to them."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{EXCEL_DIGITS}g}")
    percent = "%" if number_format.endswith("%") else ""
    if percent:
        number = (number * 100).normalize()
    whole, _, decimals = f"{abs(number):f}".partition(".")
    if padding := _PADDED_NUMBER.fullmatch(number_format):
        whole = whole.zfill(len(padding[1]))
        decimals = decimals.ljust(len(padding[2] or ""), "0")
    sign = "-" if number < 0 else ""
    return f"{sign}{whole}.{decimals}".removesuffix(".") + percent
