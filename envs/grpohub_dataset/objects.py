"""Rows that are given as a Python object: a list of dicts, a `datasets.Dataset` or a data frame."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import xxhash

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.converting import Source
from grpohub_dataset.frames import rows_of_frame
from grpohub_dataset.hub import rows_of_dataset
from grpohub_dataset.image_paths import DataFolder, SourceRow
from grpohub_dataset.image_store import ImageStore, StoredImage
from grpohub_dataset.media import embedded_kind
from grpohub_dataset.records import RecordFile, Records
from grpohub_dataset.split_names import DEFAULT_SPLIT, choose_split
from grpohub_dataset.values import first_line, numbered

NAME = "env.rows"
_KINDS = "a list of dicts, a datasets.Dataset, a pandas or polars frame, or a dict of them by split"


class Rows:
    """A copy of the user's rows, by split. Two are equal if they hold the same rows."""

    def __init__(self, given: Any) -> None:
        """Raises ValueError for anything but a table, or a dict of tables."""
        has_splits = isinstance(given, Mapping) and given and all(map(_is_table, given.values()))
        tables = given if has_splits else {DEFAULT_SPLIT: given}
        self._splits = list(map(str, tables))
        count = 0
        digest = hashlib.sha256()
        key = xxhash.xxh3_128()
        with RecordFile() as file:
            images = ImageStore(file["images"])
            for split, table in tables.items():
                records = file[f"rows of {split!s}"]
                digest.update(str(split).encode())
                for number, row in enumerate(_rows_of(table), 1):
                    plain = _plain_row(row, number, images)
                    digest.update(_ENCODER.encode(plain).encode())
                    records.append(record := _pickled(plain, number))
                    key.update(record)
                count += len(records)
            # Values of the user's own classes can have the same pickles, and yet another text.
            key.update(digest.digest())
            self._key = file.key = key.hexdigest()
        self._file = file
        self._path = file.path
        self._is_on_disk = file.is_on_disk
        # A run's config.toml holds this in place of the rows, so a resume notices other rows.
        self.__grpohub_description__ = f"{count:,} rows {digest.hexdigest()[:16]}"

    def __repr__(self) -> str:
        return self.__grpohub_description__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows) and self._key == other._key

    def __hash__(self) -> int:
        return hash(repr(self))

    def __deepcopy__(self, memo: object) -> "Rows":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Of rows that are on disk, a pickle holds only the path."""
        return {k: v for k, v in vars(self).items() if k != "_file" or not self._is_on_disk}

    @property
    def images(self) -> Records:
        """The pictures in the rows, which hold only their digests and numbers."""
        return self._file["images"]

    def open(self, split: str) -> Source:
        folder = DataFolder(Path.cwd(), is_trusted=True)
        chosen = choose_split(NAME, self._splits, split)
        place = f"{NAME}[{chosen!r}]" if len(self._splits) > 1 else NAME

        def rows() -> Iterator[SourceRow]:
            values = map(pickle.loads, self._file[f"rows of {chosen}"])
            return (SourceRow(*row, folder) for row in numbered(place, values))

        return Source(rows, lambda: f"{self._key} {chosen}" if self._is_on_disk else None)

    @cached_property
    def _file(self) -> RecordFile:
        """A process that got the rows as a pickle opens their file only if it needs them."""
        if self._path is None or (file := RecordFile.open(self._path)) is None:
            raise gh.UsageError(
                f"{NAME} were given to another process, and this one cannot open their copy. Save "
                "them as a file that each machine can read, and give that as env.path."
            )
        return file


def _is_a(value: Any, package: str, *classes: str) -> bool:
    """Like `isinstance`, for classes of packages that may not be installed."""
    return any(
        cls.__name__ in classes and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_table(value: Any) -> bool:
    if _is_list(value):
        return all(isinstance(row, Mapping) for row in value[:1])
    return hasattr(value, "columns") or hasattr(value, "column_names")


def _rows_of(table: Any) -> Iterable[Any]:
    if _is_a(table, "datasets", "Dataset"):
        return _dataset_rows(table)
    if _is_a(table, "datasets", "IterableDataset"):
        raise ValueError("a streamed dataset has no length; pass list(dataset.take(N))")
    if _is_a(table, "polars", "DataFrame", "LazyFrame"):
        return rows_of_frame(table.lazy())
    if _is_a(table, "pandas", "DataFrame"):
        return _pandas_rows(table)
    if isinstance(table, Mapping) and table and all(map(_is_list, table.values())):
        return _rows_of_columns(table)
    if isinstance(table, str):
        raise ValueError("it takes the rows themselves; a file or a hub dataset is env.path")
    if not _is_list(table):
        raise ValueError(f"it takes {_KINDS}, not a {type(table).__name__}")
    return table


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    # A transform is part of the user's rows, while a format only changes the values' types.
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    features = dataset.features.items()
    narrow = {name for name, feature in features if getattr(feature, "dtype", "") == "float32"}
    for row in rows_of_dataset(dataset):
        yield row | {k: np.float32(v) for k, v in row.items() if k in narrow and type(v) is float}


def _pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise ValueError(f"the column {frame.columns[frame.columns.duplicated()][0]!r} is repeated")
    # By columns, because a row of a frame has one dtype, which would turn integers into floats.
    return _rows_of_columns({name: column.array for name, column in frame.items()})


def _rows_of_columns(columns: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError("its columns must have the same length")
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))


def _plain_row(row: Any, number: int, images: ImageStore) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise ValueError(
            f"row {number} is a {type(row).__name__}, but each row must be a dict, such as "
            "{'prompt': 'What is 2 + 2?', 'answer': '4'}"
        )
    try:
        return _plain(row, 0, images)
    except ValueError as error:
        raise ValueError(f"row {number} {error}") from None


def _plain(value: Any, depth: int, images: ImageStore) -> Any:
    """The value in the types that a file would give, but with its pictures moved to `images`."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, bytes | PIL.Image.Image) and embedded_kind(value) == "image":
        return _stored(value, images)
    if depth > limits.MAX_DEPTH:
        raise ValueError(f"nests too deeply, over {limits.MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1, images) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1, images) for item in value]
    if isinstance(value, float | np.floating):
        # A data frame marks a missing value as NaN. Text keeps a float32's 0.1 as 0.1.
        return None if np.isnan(value) else float(str(value))
    if _is_a(value, "pandas", "NAType", "NaTType"):
        return None
    return _plain(value.tolist(), depth + 1, images) if hasattr(value, "tolist") else value


def _stored(image: bytes | PIL.Image.Image, images: ImageStore) -> StoredImage:
    try:
        if isinstance(image, PIL.Image.Image):
            return images.add_pil(image)
        return images.add_bytes(image)
    except (ValueError, OSError) as error:
        raise ValueError(f"has a picture that cannot be read: {error}") from None


def _stable_text(value: Any) -> str:
    """Text that is the same in each process, which the address in a default `repr` is not."""
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text


_ENCODER = json.JSONEncoder(default=_stable_text)


def _pickled(row: dict[str, Any], number: int) -> bytes:
    try:
        return pickle.dumps(row)
    except Exception as error:  # Each kind of object refuses in its own way.
        raise ValueError(f"row {number} cannot be pickled: {first_line(error)}") from error
