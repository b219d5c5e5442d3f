"""Choosing the reader for a file, a glob of files, or a hub dataset."""

import codecs
import contextlib
import glob
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import grpohub as gh
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.converting import Source, files_digest
from grpohub_dataset.frames import read_parquet
from grpohub_dataset.hub import cache_folder, dataset_digest, load_hub, rows_of_dataset
from grpohub_dataset.image_folders import read_image_folder
from grpohub_dataset.image_paths import DataFolder, SourceRow
from grpohub_dataset.json_files import read_json, read_json_lines
from grpohub_dataset.sheets import read_sheet
from grpohub_dataset.split_names import DEFAULT_SPLIT
from grpohub_dataset.text_files import TextFile, format_of
from grpohub_dataset.values import Row, numbered
from grpohub_dataset.workbooks import read_workbook

SHEETS = (".csv", ".tsv", ".txt")
TEXT_FORMATS = (*SHEETS, ".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm")

_SUFFIXES = ".csv, .tsv, .json, .jsonl (each also as .gz), .parquet or .xlsx"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_glob(name: str) -> bool:
    return any(mark in name for mark in "*?[") and not Path(name).exists()


def is_local_file(name: str) -> bool:
    return is_glob(name) or Path(name).is_file()


def is_on_hub(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _names_a_file(Path(name))


def _names_a_file(path: Path) -> bool:
    return path.exists() or format_of(path) in (*TEXT_FORMATS, *WORKBOOKS, ".parquet")


def has_splits(name: str) -> bool:
    """Whether it can have named parts: hub splits, the lists of a JSON object, or sheets."""
    return not is_local_file(name) or format_of(Path(name)) in (".json", *WORKBOOKS)


@dataclass(frozen=True)
class RowSource:
    wanted: ColumnNames
    encoding: str
    subset: str | None
    may_lack_subset: bool = False
    """Whether the subset was named for another dataset, so that this one need not have it."""
    commits: Mapping[str, str] = field(default_factory=dict)

    def open(self, name: str, split: str) -> Source:
        if is_glob(name):
            return self._files(_shards(name), split)
        path = Path(name)
        if path.is_dir():
            may_be_image_folder = self.wanted.reads_images and not self.subset
            if may_be_image_folder and (rows := read_image_folder(path, split, self._file)):
                return Source(rows)
            return self._hub(name, split, DataFolder(path))
        if _names_a_file(path):
            return self._files([path], split)
        if is_on_hub(name):
            commit = self.commits.get(name)
            return self._hub(name, split, cache_folder(name, commit), commit)
        raise gh.UsageError(
            f"there is no file {name!r}. env.path takes a {_SUFFIXES} file, or a hub dataset's "
            "OWNER/NAME."
        )

    def _files(self, paths: list[Path], split: str) -> Source:
        return Source(
            lambda: itertools.chain.from_iterable(self._file(path, split) for path in paths),
            lambda: files_digest(paths, self.encoding, split),
        )

    def _hub(self, name: str, split: str, folder: DataFolder, commit: str | None = None) -> Source:
        table = load_hub(name, self.subset, split, self.may_lack_subset, commit)
        return Source(
            lambda: _in(folder, numbered(name, rows_of_dataset(table))),
            lambda: dataset_digest(table, split),
        )

    def _file(self, path: Path, split: str = DEFAULT_SPLIT) -> Iterator[SourceRow]:
        return _in(DataFolder(path.parent), self._read(path, split))

    def _read(self, path: Path, split: str) -> Iterator[Row]:
        if path.suffix.lower() == ".parquet":
            return read_parquet(path)
        if path.suffix.lower() in WORKBOOKS:
            return read_workbook(path, self.wanted, split)
        suffix = format_of(path)
        if (suffix == ".txt" or suffix not in TEXT_FORMATS) and _may_be_json_lines(path):
            suffix = ".jsonl"
        if suffix not in TEXT_FORMATS:
            raise gh.UsageError(f"{path} cannot be read by its suffix; save it as {_SUFFIXES}.")
        file = TextFile(path, self.encoding)
        file.check_expanded_size()
        if suffix in SHEETS:
            return read_sheet(file, self.wanted)
        if suffix == ".json":
            return read_json(file, self.wanted, split)
        return read_json_lines(file, self.wanted)


def _in(folder: DataFolder, rows: Iterator[Row]) -> Iterator[SourceRow]:
    return (SourceRow(place, values, folder) for place, values in rows)


def _may_be_json_lines(path: Path) -> bool:
    """Whether a file starts with an object. A pipe cannot be read twice, so it is taken to."""
    if not path.is_file():
        return path.is_fifo()
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return False


def _shards(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    # Excel keeps a lock file that starts with ~$ beside an open workbook.
    files = sorted(path for path in matches if path.is_file() and not path.name.startswith("~$"))
    if not files:
        raise gh.UsageError(f"no file matches {pattern!r}.")
    return files
