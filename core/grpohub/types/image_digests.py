"""Comparing tasks by what their pictures hold, and not by an object's address or a file's name."""

from pathlib import Path
from typing import Any

import PIL.Image
import xxhash

from grpohub.types.content import source_of
from grpohub.types.image_parts import is_image_part
from grpohub.types.images import MAX_IMAGE_BYTES, load_pixels


def by_content(value: Any) -> Any:
    """Nested lists and dicts, with a digest in place of each image part, PIL image and bytes."""
    try:
        return _by_content(value)
    except RecursionError:
        return value


def _by_content(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image | bytes):
        return f"<{source_digest(value)[0]}>"
    if type(value) in (list, tuple):
        return type(value)(map(_by_content, value))
    if type(value) is not dict:
        return value
    if is_image_part(value) and (source := source_of(value)) is not None:
        return f"<picture {source_digest(source)[0]}>"
    return {key: _by_content(item) for key, item in value.items()}


def source_digest(source: Any) -> tuple[str, int]:
    """A picture's digest, and the bytes that it took. It decodes no file, and never raises.

    `Image.of` would compress a PIL image, which is slow and differs between versions of zlib.
    """
    try:
        data = _bytes_of(source)
    except Exception:
        # The episode that shows this picture says what is wrong with it.
        data = ascii(source if isinstance(source, str | Path) else type(source)).encode()
    return xxhash.xxh3_64_hexdigest(data), len(data)


def _bytes_of(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, PIL.Image.Image):
        load_pixels(source)
        return f"{source.mode} {source.size} {source.getpalette()}".encode() + source.tobytes()
    if isinstance(source, str) and source.startswith("data:"):
        return source.encode()
    file = Path(source).expanduser()
    if not file.is_file() or file.stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError("it is no file within the limit")
    return file.read_bytes()
