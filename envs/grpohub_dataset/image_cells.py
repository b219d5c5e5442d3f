"""The pictures in a cell or a content part, in each of the forms that datasets give them."""

import ast
import base64
import contextlib
import os
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from grpohub_dataset import limits
from grpohub_dataset.image_paths import DataFolder
from grpohub_dataset.image_store import ImageStore, StoredImage
from grpohub_dataset.media import (
    BASE64_IMAGE,
    IMAGE_SUFFIX,
    LONGEST_FILE_NAME,
    NO_AUDIO_OR_VIDEO,
    embedded_kind,
    file_kind,
    source_of,
)
from grpohub_dataset.values import is_empty, unpacked

_BETWEEN_PATHS = re.compile(rf"({IMAGE_SUFFIX})\s*(?:[;,|\n]\s*|$)", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"zip://(.+?)::(.+)")
"""How `datasets` names a picture in an image folder that was published as an archive."""


def sources_in(cell: Any) -> list[Any]:
    """Each picture or path that the cell may hold, as it is written."""
    value = _parsed(cell)
    if isinstance(value, str) and len(value) < LONGEST_FILE_NAME and "::" not in value:
        value = _BETWEEN_PATHS.sub("\\1\0", value).split("\0")
    items = value if isinstance(value, list) else [value]
    sources = (_source(item) for item in items)
    return [source for source in sources if not is_empty(source) and source != b""]


def _parsed(cell: Any) -> Any:
    """The list or object in a cell, as JSON or as pandas writes one into a CSV file."""
    value = unpacked(cell)
    if isinstance(value, str) and value.startswith(("['", "{'", "[{'")):
        errors = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            # NumPy writes no commas, so Python would read its list as one joined string.
            return ast.literal_eval(re.sub(r"'\s+'", "', '", value) if value[1] == "'" else value)
    return value


def _source(item: Any) -> Any:
    if isinstance(item, dict):
        return source_of(item) or (item if any(item.values()) else None)
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return item.strip() if isinstance(item, str) else item


def is_media(source: Any, folder: DataFolder) -> bool:
    """Whether this is meant as a picture or other media, and not as a container's name, say."""
    if not isinstance(source, str):
        # A list at this depth is an array of pixels.
        return isinstance(source, bytes | list | StoredImage)
    if source.startswith(("data:image/", "zip://", *BASE64_IMAGE)) or file_kind(source):
        return True
    return folder.has_image(source) or _is_base64_webp(source)


def _decoded(text: str) -> bytes:
    """The bytes in a data URI or in bare base64."""
    try:
        return base64.b64decode(text.partition(";base64,")[2] or text)
    except ValueError as error:
        raise ValueError(f"the picture is not valid base64: {error}") from None


def _is_base64_webp(text: str) -> bool:
    return text.startswith("UklGR") and text[11:16].endswith("RUJQ")


class SourceReader:
    """Puts pictures into a store, without decoding them."""

    def __init__(self, store: ImageStore) -> None:
        self._store = store
        self._archive: zipfile.ZipFile | None = None

    def read(self, source: Any, folder: DataFolder) -> StoredImage:
        kind = embedded_kind(source) or (isinstance(source, str) and file_kind(source))
        if kind == "unsupported":
            raise ValueError(f"the file is no picture, and {NO_AUDIO_OR_VIDEO}")
        if isinstance(source, StoredImage):
            return source
        if isinstance(source, bytes):
            return self._store.add_bytes(source)
        if not isinstance(source, str):
            raise ValueError(f"a picture is a PIL image, bytes or a path, not {source!r:.40}")
        if source.startswith(("data:", *BASE64_IMAGE)) or _is_base64_webp(source):
            return self._store.add_bytes(_decoded(source))
        try:
            if found := _IN_ARCHIVE.fullmatch(source):
                return self._store.add_bytes(self._member(folder.find(found[2]), found[1]))
            return self._store.add_file(folder.find(source))
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"the picture {source[:200]!r} cannot be read: {error}") from None

    def _member(self, archive: Path, name: str) -> bytes:
        if self._archive is None or self._archive.filename != str(archive):
            self._archive = zipfile.ZipFile(archive)
        if self._archive.getinfo(name).file_size > limits.MAX_EXPANDED_BYTES:
            raise ValueError(f"{name[:200]!r} expands to over {limits.MAX_EXPANDED_BYTES:,} bytes")
        return self._archive.read(name)
