"""JSON and JSON Lines, under either suffix."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.json_stream import can_stream, streamed_values
from grpohub_dataset.messages import is_conversation
from grpohub_dataset.split_names import DEFAULT_SPLIT, choose_split, is_named
from grpohub_dataset.text_files import BYTE_ORDER_MARK, TextFile
from grpohub_dataset.values import JSON, Row

# Files that were joined may each start with a byte-order mark.
_VALUE_START = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")


def read_json_lines(file: TextFile, wanted: ColumnNames) -> Iterator[Row]:
    is_first = True
    for number, line in file.lines():
        text = line.removeprefix(BYTE_ORDER_MARK).strip()
        if not text:
            continue
        if is_first and (text == "{" or text.startswith("[")):
            yield from read_json(file, wanted, DEFAULT_SPLIT)
            return
        is_first = False
        try:
            value = JSON.decode(text)
        except (ValueError, RecursionError) as error:
            _refuse(file.path, number, error)
        yield _row(f"{file.path}, line {number}", value)


def read_json(file: TextFile, wanted: ColumnNames, split: str) -> Iterator[Row]:
    """The rows of one JSON document, or of several objects that follow each other."""
    path = file.path
    size = path.stat().st_size if path.is_file() else 0
    if size > limits.BATCH_BYTES and not is_named(split) and can_stream(file):
        yield from itertools.starmap(_row, streamed_values(file))
        return
    if size > limits.MAX_JSON_BYTES:
        raise gh.UsageError(
            f"{path} is over {limits.MAX_JSON_BYTES:,} bytes; save it as .jsonl or .parquet."
        )
    for line, value, is_whole_file in _values(path, file.read()):
        if isinstance(value, dict) and is_whole_file:
            value = _wrapped_rows(path, value, wanted, split)
        elif is_named(split):
            raise gh.UsageError(f"{path} has no splits, so it has none called {split!r}.")
        if not isinstance(value, list):
            yield _row(f"{path}, line {line}", value)
            continue
        start = f"{path}" if is_whole_file else f"{path}, line {line}"
        value.reverse()  # Each item can then be let go once it is read.
        for number in range(1, len(value) + 1):
            yield _row(f"{start}, item {number}", value.pop())


def _values(path: Path, text: str) -> Iterator[tuple[int, Any, bool]]:
    """Each top-level value, with its line and whether it is the only one."""
    line = 1
    counted = 0
    is_first = True
    found = _VALUE_START.search(text)
    while found:
        start = found.start()
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            _refuse(path, getattr(error, "lineno", line), error)
        found = _VALUE_START.search(text, end)
        if found is None:
            text = ""  # The text would otherwise stay in memory beside its rows.
        yield line, value, is_first and found is None
        is_first = False


def _wrapped_rows(path: Path, document: dict[str, Any], wanted: ColumnNames, split: str) -> Any:
    """The rows in an object such as {"data": [...]}, or the object itself if it is a row."""
    tables = {
        key: value
        for key, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not is_conversation(value[:1])
    }
    with_prompts = {key: rows for key, rows in tables.items() if wanted.prompt_match(rows[0])}
    if with_prompts or (tables and not wanted.prompt_match(document)):
        return tables[choose_split(path, with_prompts or tables, split)]
    if is_named(split):
        raise gh.UsageError(f"{path} has no splits, so it has none called {split!r}.")
    if document.get("data") == []:
        return []
    return _rows_of_columns(document) or document


def _rows_of_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of {"prompt": [...], "answer": [...]}, or of what pandas writes by default."""
    columns = list(document.values())
    if all(isinstance(column, list) and not is_conversation(column) for column in columns):
        if len(set(map(len, columns))) == 1:
            return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    elif all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        labels = list(columns[0])
        if all(label.isdecimal() for label in labels):
            return [{name: column[label] for name, column in document.items()} for label in labels]
    return []


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise gh.UsageError(f'{place}: a task must be an object, as {{"prompt": "..."}}.')
    return place, value


def _refuse(path: Path, line: int, error: Exception) -> NoReturn:
    if isinstance(error, RecursionError):
        cause = f"the JSON nests too deeply, over {limits.MAX_DEPTH} levels"
    elif isinstance(error, json.JSONDecodeError):
        cause = (
            f"not valid JSON ({error.msg}: column {error.colno}). The file must hold one list of "
            "objects, or one whole object on each line"
        )
    else:
        cause = str(error)
    raise gh.UsageError(f"{path}, line {line}: {cause}.") from None
