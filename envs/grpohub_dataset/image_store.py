"""A dataset's pictures, known by their content and kept on disk until a task needs one.

Until then, a prompt is text with a mark for each picture. The mark holds the picture's digest, so
a hash of the text tells two pictures apart. Each row has the locations of its own pictures.
"""

import contextlib
import hashlib
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import PIL.Image
import xxhash

from grpohub_dataset.records import Records

# Unicode sets these two characters aside for a program's internal use.
EMPTY_MARK = "\ufdd0\ufdd1"
"""A place that a picture from another column has yet to fill."""
_MARK = re.compile("\ufdd0([0-9a-f]{32})\ufdd1")

REMEMBERED_IMAGES = 100_000
"""A picture that comes again after more others than this is read, or stored, again."""

Location = str | int
"""A picture's path, or else its number in the store."""
Locations = Mapping[str, Location]
"""A row's pictures, by their digests."""


@dataclass(frozen=True)
class StoredImage:
    digest: str
    location: Location = field(compare=False, repr=False)

    @property
    def mark(self) -> str:
        return f"\ufdd0{self.digest}\ufdd1"


class ImageStore:
    """Files stay where they are, and other pictures go into `records`.

    `earlier` are the records of the store that the rows' `StoredImage`s are from.
    """

    def __init__(self, records: Records, earlier: Sequence[bytes] = ()) -> None:
        self._records = records
        self._earlier = earlier
        self._recent: dict[str, StoredImage] = {}
        """The pictures by their paths or digests."""

    def add_file(self, path: Path) -> StoredImage:
        name = str(path)
        if name not in self._recent:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            self._remember(name, StoredImage(digest, name))
        return self._recent[name]

    def add_bytes(self, data: bytes) -> StoredImage:
        digest = xxhash.xxh3_128_hexdigest(data)
        return self._recent.get(digest) or self._write(digest, data)

    def add_pil(self, image: PIL.Image.Image) -> StoredImage:
        # Pillow decodes a file when its pixels are first read, and then keeps them.
        if getattr(image, "tile", None) and not image.tell():
            return self.add_bytes(_undecoded_file(image))
        form = (image.mode, image.size, image.getpalette(), image.info.get("transparency"))
        hasher = xxhash.xxh3_128(repr(form).encode())
        hasher.update(image.tobytes())
        digest = hasher.hexdigest()
        return self._recent.get(digest) or self._write(digest, image.copy())

    def load(self, location: Location) -> str | bytes | PIL.Image.Image:
        """The picture as an image part takes it: a path, the bytes of a file, or a PIL image."""
        if isinstance(location, str):
            return _ImageFile(location)
        own = location - len(self._earlier)
        return pickle.loads(self._earlier[location] if own < 0 else self._records[own])

    def content(self, text: str, locations: Locations, place: str) -> str | list[dict[str, Any]]:
        """The content of a message in the row at `place`: the text, or parts if it has marks."""
        pieces = split_at_marks(text, locations)
        if all(isinstance(piece, str) for piece in pieces):
            return text
        return [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "image", "image": _named(self.load(piece.location), place)}
            for piece in pieces
        ]

    def _write(self, digest: str, image: bytes | PIL.Image.Image) -> StoredImage:
        stored = StoredImage(digest, len(self._earlier) + len(self._records))
        self._records.append(pickle.dumps(image))
        self._remember(digest, stored)
        return stored

    def _remember(self, name: str, image: StoredImage) -> None:
        if len(self._recent) >= REMEMBERED_IMAGES:
            self._recent.clear()
        self._recent[name] = image


def has_marks(text: str) -> bool:
    return "\ufdd0" in text and bool(_MARK.search(text))


def split_at_marks(text: str, locations: Locations) -> list[str | StoredImage]:
    """The pictures that the text has marks for, and the text around them."""
    pieces: list[str | StoredImage] = []
    end = 0
    for found in _MARK.finditer(text):
        if found[1] in locations:
            pieces += [text[end : found.start()], StoredImage(found[1], locations[found[1]])]
            end = found.end()
    return [piece for piece in (*pieces, text[end:]) if piece]


class _NamedBytes(bytes):
    """An error about this picture gives its `name`, as one about a file gives the path."""

    name: str


class _ImageFile(str):
    """A picture's path. Its pickle has the file too, which another machine may lack."""

    def __deepcopy__(self, memo: object) -> "_ImageFile":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _path_or_bytes, (str(self), _read(self))


def _path_or_bytes(path: str, data: bytes | None) -> Any:
    return _ImageFile(path) if data is None or _read(path) == data else _named(data, path)


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):  # The episode that shows the picture says what is wrong.
        return Path(path).read_bytes()
    return None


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
