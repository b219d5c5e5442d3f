"""Turning a source's rows into records, or finding the copy that an earlier run has kept."""

import hashlib
import importlib.metadata
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pydantic
import xxhash

import grpohub as gh
from grpohub_dataset import cache_folder, limits, side_effects
from grpohub_dataset.image_paths import SourceRow
from grpohub_dataset.records import RecordFile

log = logging.getLogger("grpohub.dataset")

LIBRARIES = ("datasets", "openpyxl", "pillow", "polars", "pyarrow")
"""Another version of one of these might read the same file in another way."""


class Source(NamedTuple):
    rows: Callable[[], Iterator[SourceRow]]
    digest: Callable[[], str | None] = lambda: None
    """A digest of all that decides the rows. None if there is none, or if they are few."""


def files_digest(paths: Sequence[Path], *details: object) -> str | None:
    """A digest of the files' names and content. None if they are small, or one is a pipe."""
    with suppress(OSError):  # Reading the rows says what is wrong.
        size = sum(path.stat().st_size for path in paths)
        if size > limits.BATCH_BYTES // 16 and all(map(Path.is_file, paths)):
            return _digest([(str(path), _content(path)) for path in paths], details)
    return None


def convert(
    source: Source,
    settings: object,
    write: Callable[[Iterator[SourceRow], RecordFile], None],
    told: set[str],
) -> RecordFile:
    """The records that `write` makes of the rows. The `repr` of `settings` has all that it uses.

    `told` has the kinds of notice that the log has already.
    """
    content = source.digest()
    key = content and _digest(content, settings, _code_digest())
    with side_effects.recording(told) as effects:
        if key and (kept := RecordFile.open(cache_folder.kept_file(key))):
            for notice in kept["notices"]:
                side_effects.tell(*json.loads(notice))
            return kept
        with RecordFile() as file:
            write(source.rows(), file)
            for told_now in effects.notices:
                file["notices"].append(json.dumps(told_now).encode())
            # A file that changed while it was read must not be kept under its old digest.
            if file.is_on_disk and not effects.looked_at_other_files and source.digest() == content:
                file.key = key
    if file.path is not None:
        log.info("The checked rows are kept for the next start, in %s.", file.path)
    return file


def _code_digest() -> str:
    """The rules by which rows are read are in this package, in grpohub, and in the libraries."""
    packages = Path(__file__).parent, Path(gh.__file__).parent
    files = [path for package in packages for path in sorted(package.rglob("*.py"))]
    code = [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files]
    return _digest(code, sys.version, pydantic.VERSION, list(map(_version, LIBRARIES)))


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
