"""Rows from each kind of file, and from the hub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpohub as gh
from grpohub_dataset.columns import ColumnNames, JsonNumber
from grpohub_dataset.sheets import read_sheet

Row = tuple[str, dict[str, Any]]
"""A row's location, for error messages, and its values by column."""

_SUFFIXES = ".csv, .tsv, .json, .jsonl or .parquet"
_JSON = json.JSONDecoder(parse_float=JsonNumber.of)


def read(name: str, wanted: ColumnNames, subset: str | None, split: str) -> Iterator[Row]:
    path = Path(name)
    suffix = path.suffix.lower()
    is_file = path.exists() and not path.is_dir()
    readers = {".json": _json, ".jsonl": _lines, ".ndjson": _lines, ".parquet": _parquet}
    if suffix in (".csv", ".tsv", ".txt") and not path.is_dir():
        return read_sheet(path, wanted)
    if suffix in readers and not path.is_dir():
        return readers[suffix](path)
    if is_file:
        raise gh.UsageError(f"{name} cannot be read by its suffix; save it as {_SUFFIXES}.")
    if not (path.is_dir() or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)):
        raise gh.UsageError(
            f"there is no file {name!r}. env.path takes a {_SUFFIXES} file, or a hub dataset's "
            "OWNER/NAME."
        )
    return _hub(name, subset, split)


def _lines(path: Path) -> Iterator[Row]:
    for number, line in gh.read_lines(path):
        place = f"line {number}"
        yield place, _object(_parsed(line, f"{path}, {place}"), path, place)


def _json(path: Path) -> Iterator[Row]:
    try:
        items = _parsed(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise gh.UsageError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise gh.UsageError(f"cannot read {path}: {error.strerror}.") from error
    if not isinstance(items, list):
        raise gh.UsageError(f"{path} must hold a list, with one object for each task.")
    items.reverse()  # so that each can be let go once it is read
    for place in (f"item {number + 1}" for number in range(len(items))):
        yield place, _object(items.pop(), path, place)


def _parsed(text: str, where: str) -> Any:
    try:
        return _JSON.decode(text)
    except RecursionError:
        raise gh.UsageError(f"{where}: the JSON nests too deeply.") from None
    except ValueError as error:
        cause = str(error) if "\n" in text else str(error).replace("line 1 column", "column")
        advice = "A .json file holds one list, and a .jsonl file one whole object on each line."
        raise gh.UsageError(f"{where}: not valid JSON ({cause}). {advice}") from None


def _object(value: Any, path: Path, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise gh.UsageError(f'{path}, {place}: a task must be an object, as {{"prompt": "..."}}.')
    return value


def _parquet(path: Path) -> Iterator[Row]:
    import polars as pl

    try:
        # Through text, or a float32's 0.1 would become 0.10000000149011612.
        widened = pl.col(pl.Float32).cast(pl.String).cast(pl.Float64)
        table = pl.scan_parquet(path, glob=False).with_columns(widened)
        batches = table.collect_batches(chunk_size=10_000)
        rows = (row for batch in batches for row in batch.iter_rows(named=True))
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise gh.UsageError(f"cannot read {path}: {_first_line(error)}") from error


def _hub(name: str, subset: str | None, split: str) -> Iterator[Row]:
    try:
        import datasets
    except ImportError as error:
        raise gh.UsageError(
            f"{name!r} is no file, and a hub dataset needs the extra grpohub[datasets]."
        ) from error
    try:
        table = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise gh.UsageError(
            f"{name!r} is no file, and cannot be loaded as a hub dataset: {_first_line(error)}"
        ) from error
    for first, batch in zip(range(1, len(table) + 1, 10_000), table.iter(10_000), strict=True):
        for number, values in enumerate(zip(*batch.values(), strict=True), first):
            yield f"row {number}", dict(zip(batch, values, strict=True))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
