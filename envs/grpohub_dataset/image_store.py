"""A dataset's pictures, known by their content and kept on disk until a task needs one.

Until then, a prompt is text with a mark for each picture. The mark holds the picture's digest, so
a hash of the text tells two pictures apart.
"""

import hashlib
import os
import pickle
import re
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import PIL.Image
import xxhash

import grpohub as gh

# Unicode sets these two characters aside for a program's internal use.
EMPTY_MARK = "\ufdd0\ufdd1"
"""A place that a picture from another column has yet to fill."""
_MARK = re.compile("\ufdd0([0-9a-f]{32})\ufdd1")


@dataclass(frozen=True)
class StoredImage:
    digest: str

    @property
    def mark(self) -> str:
        return f"\ufdd0{self.digest}\ufdd1"


class _Extent(NamedTuple):
    offset: int
    size: int
    is_pickled: bool


class _NamedBytes(bytes):
    """An error about this picture gives its `name`, as one about a file gives the path."""

    name: str


class ImageStore:
    """Files stay where they are. Other pictures go into one temporary file, each only once."""

    def __init__(self) -> None:
        self._places: dict[str, str | _Extent] = {}
        self._by_path: dict[str, StoredImage] = {}

    def __getstate__(self) -> list[tuple[str, Any]]:
        """Another process cannot open the temporary file, so it gets the pictures themselves."""
        return [(digest, self.load(digest)) for digest in self._places]

    def __setstate__(self, images: list[tuple[str, Any]]) -> None:
        self._by_path = {}
        self._places = {
            digest: image if isinstance(image, str) else self._write(image)
            for digest, image in images
        }

    def add_file(self, path: Path) -> StoredImage:
        name = str(path)
        if name not in self._by_path:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            self._places.setdefault(digest, name)
            self._by_path[name] = StoredImage(digest)
        return self._by_path[name]

    def add_bytes(self, data: bytes) -> StoredImage:
        digest = xxhash.xxh3_128_hexdigest(data)
        if digest not in self._places:
            self._places[digest] = self._write(data)
        return StoredImage(digest)

    def add_pil(self, image: PIL.Image.Image) -> StoredImage:
        # Pillow decodes a file when its pixels are first read, and then keeps them.
        if getattr(image, "tile", None) and not image.tell():
            return self.add_bytes(_undecoded_file(image))
        form = (image.mode, image.size, image.getpalette(), image.info.get("transparency"))
        hasher = xxhash.xxh3_128(repr(form).encode())
        hasher.update(image.tobytes())
        digest = hasher.hexdigest()
        if digest not in self._places:
            self._places[digest] = self._write(image)
        return StoredImage(digest)

    def load(self, digest: str) -> str | bytes | PIL.Image.Image:
        """The picture as an image part takes it: a path, the bytes of a file, or a PIL image."""
        place = self._places[digest]
        if isinstance(place, str):
            return place
        # This moves no file position, so any thread may call it.
        data = os.pread(self._file.fileno(), place.size, place.offset)
        return pickle.loads(data) if place.is_pickled else data

    def split(self, text: str) -> list[str | StoredImage]:
        """The pictures that the text has marks for, and the text around them."""
        pieces: list[str | StoredImage] = []
        end = 0
        for found in _MARK.finditer(text):
            if found[1] in self._places:
                pieces += [text[end : found.start()], StoredImage(found[1])]
                end = found.end()
        return [piece for piece in (*pieces, text[end:]) if piece]

    def content(self, text: str, place: str) -> str | list[dict[str, Any]]:
        """The content of a message in the row at `place`: the text, or parts if it has marks."""
        pieces = self.split(text)
        if all(isinstance(piece, str) for piece in pieces):
            return text
        return [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "image", "image": _named(self.load(piece.digest), place)}
            for piece in pieces
        ]

    @cached_property
    def _file(self) -> IO[bytes]:
        # The file has no name, so it is gone however the process ends.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _write(self, image: bytes | PIL.Image.Image) -> _Extent:
        data = image if isinstance(image, bytes) else pickle.dumps(image.copy())
        try:
            offset = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise gh.UsageError(
                f"the dataset's pictures cannot be kept in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None
        return _Extent(offset, len(data), is_pickled=data is not image)


def has_marks(text: str) -> bool:
    return "\ufdd0" in text and bool(_MARK.search(text))


def _named(image: Any, place: str) -> Any:
    if isinstance(image, bytes):
        image = _NamedBytes(image)
        image.name = place
    return image


def _undecoded_file(image: Any) -> bytes:
    if image.fp is None or image.fp.closed:
        raise ValueError("the PIL image's file is closed; give its path instead")
    image.fp.seek(0)
    data: bytes = image.fp.read()
    return data
