"""The hub's image folder: pictures beside a `metadata` file, which names each in `file_name`."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from grpohub_dataset.fields import folded
from grpohub_dataset.image_cells import is_media, sources_in
from grpohub_dataset.image_paths import SourceRow
from grpohub_dataset.split_names import DEFAULT_SPLIT, HELD_OUT_NAMES, choose_split

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_SPLIT = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT_NAMES)})(?:ing)?(?![a-z])")
_FILE_NAME = re.compile(r"(.+_)?file_names?")

ReadFile = Callable[[Path], Iterator[SourceRow]]


def read_image_folder(
    folder: Path, split: str, read: ReadFile
) -> Callable[[], Iterator[SourceRow]] | None:
    """A function that reads the rows of a split, or None if this is no image folder.

    `datasets` could read it too, but would turn the answer 007 into 7, and is only an extra.
    """
    card = folder / "README.md"
    if card.is_file() and b"\nconfigs:" in card.read_bytes():
        return None
    files = sorted(
        file
        for file in folder.rglob("metadata.*")
        if file.name in METADATA_FILES
        and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
    )
    if not files or not any(map(_names_media, _rows_if_named(files[0], read))):
        return None
    names = dict.fromkeys(name for name, _ in _by_split(folder, files, read))
    chosen = choose_split(folder, names, split)
    return lambda: (row for name, row in _by_split(folder, files, read) if name == chosen)


def _by_split(folder: Path, files: list[Path], read: ReadFile) -> Iterator[tuple[str, SourceRow]]:
    for file in files:
        of_file = _split_in(file.parent.relative_to(folder).as_posix())
        for row in read(file):
            yield of_file or _split_of_row(row) or DEFAULT_SPLIT, row


def _split_of_row(row: SourceRow) -> str | None:
    """One file at the top may list the pictures of all splits."""
    first = str(next(iter(_files_of(row)), "")).replace("\\", "/")
    return _split_in(first.rpartition("/")[0])


def _rows_if_named(file: Path, read: ReadFile) -> Iterator[SourceRow]:
    """Nothing, if the file lacks the column. It may then be about a dataset of another layout."""
    if file.suffix != ".parquet":
        with file.open("rb") as stream:
            if b"file_name" not in stream.read(2**20).lower().replace(b"\0", b""):
                return iter(())
    return itertools.islice(read(file), 1000)


def _split_in(path: str) -> str | None:
    found = _SPLIT.search(path.lower())
    return found[1] if found else None


def _files_of(row: SourceRow) -> list[Any]:
    cells = (cell for name, cell in row.values.items() if _FILE_NAME.fullmatch(folded(name)))
    return [source for cell in cells for source in sources_in(cell)]


def _names_media(row: SourceRow) -> bool:
    return any(is_media(source, row.folder) for source in _files_of(row))
