"""A picture as the core holds it: the bytes of an image file, known by their digest."""

import base64
import binascii
import io
import math
import os
import reprlib
import threading
import warnings
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import xxhash

MAX_IMAGE_BYTES = 32_000_000
MAX_IMAGE_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow reads more, but for some of those it would start another program."""

_WEB_FORMATS = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp"}
_ORIENTATION = 0x0112

_in_use: weakref.WeakValueDictionary[str, "Image"] = weakref.WeakValueDictionary()
"""The episodes of a group give the same picture, which is then checked and held only once."""
_loading = threading.Lock()
"""An opened PIL image reads its file when it is first used, which two threads must not both do."""


@dataclass(frozen=True)
class Image:
    """A whole picture within the limits. Two are equal if their files are."""

    digest: str
    data: bytes = field(compare=False, repr=False)
    width: int = field(compare=False)
    height: int = field(compare=False)
    media_type: str | None = field(compare=False)
    """None if not every program would show `data` as `decode` does."""

    @classmethod
    def of(cls, source: Any) -> "Image":
        """The picture in a PIL image, bytes, a data URI or a file. Raises `ValueError`."""
        if isinstance(source, Image):
            return source
        if isinstance(source, PIL.Image.Image):
            return _from_pixels(source)
        if isinstance(source, bytes | bytearray):
            return _from_named_bytes(bytes(source), getattr(source, "name", None))
        if isinstance(source, str) and source.startswith("data:"):
            return _from_bytes(_data_of_uri(source))
        if isinstance(source, str | os.PathLike):
            return _from_file(os.fspath(source))
        raise ValueError(f"a picture is a PIL image, bytes or a path, not {reprlib.repr(source)}")

    def decode(self) -> PIL.Image.Image:
        """The RGB pixels as a viewer shows them: upright, and on white where transparent."""
        return as_shown(open_header(self.data))

    def within(self, max_pixels: int | None) -> "Image":
        """This picture, scaled down in proportion if it has more pixels than that."""
        if max_pixels is None or self.width * self.height <= max_pixels:
            return self
        name = f"{self.digest} within {max_pixels}"
        if (known := _in_use.get(name)) is not None:
            return known
        scale = math.sqrt(max_pixels / (self.width * self.height))
        size = max(1, int(self.width * scale)), max(1, int(self.height * scale))
        scaled = _as_png(self.decode().resize(size, PIL.Image.Resampling.BICUBIC))
        return _in_use.setdefault(name, scaled)

    def for_web(self) -> "Image":
        """The same picture in a file that any browser or server shows as the model sees it."""
        return self if self.media_type else _as_png(self.decode())

    def to_data_uri(self) -> str:
        image = self.for_web()
        return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def load_pixels(given: PIL.Image.Image) -> None:
    """Decode a PIL image in place, if it is within the limits. Raises `ValueError`."""
    _check_pixels(given.size)
    with _loading:
        try:
            given.load()
        except Exception as error:
            # Pillow would pass off what it got of the pixels as the whole on a second try.
            given.close()
            raise ValueError(f"the PIL image is damaged or closed: {error}") from None


def _from_file(path: str) -> Image:
    if path.startswith(("http://", "https://")):
        raise ValueError(f"no picture is fetched from a URL, such as {reprlib.repr(path)}")
    file = Path(path).expanduser()
    try:
        # Reading a pipe or a device might never end.
        if not file.is_file():
            raise ValueError("there is no such file")
        _check_bytes(file.stat().st_size)
        return _from_bytes(file.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"the picture {path[:300]!r}: {reason}") from None


def _from_named_bytes(data: bytes, name: str | None) -> Image:
    """A dataset names the bytes by their row, since they have no path."""
    try:
        return _from_bytes(data)
    except ValueError as error:
        raise ValueError(f"the picture in {name}: {error}" if name else str(error)) from None


def _data_of_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    if not header.endswith(";base64"):
        raise ValueError("a picture's data URI must start as data:image/png;base64, does")
    _check_bytes(len(payload) * 3 // 4)
    try:
        return base64.b64decode(payload)
    except (binascii.Error, ValueError) as error:
        raise ValueError(f"a picture's data URI is not valid base64: {error}") from None


def _from_bytes(data: bytes) -> Image:
    _check_bytes(len(data))
    digest = xxhash.xxh3_128_hexdigest(data)
    if (known := _in_use.get(digest)) is not None:
        return known
    opened = open_header(data)
    _check_pixels(opened.size)
    # Pillow raises errors of many kinds on a damaged file.
    try:
        # A phone's JPEG may hold a preview or a depth map as a second frame.
        has_frames = opened.format != "MPO" and getattr(opened, "is_animated", False)
        opened.load()
        is_upright = opened.getexif().get(_ORIENTATION, 1) == 1
        width, height = opened.size if is_upright else as_shown(opened).size
    except Exception as error:
        raise ValueError(f"the image file is damaged: {error}") from None
    if has_frames:
        raise ValueError("the image file has several frames, and video is not supported")
    is_plain = is_upright and opened.mode in ("RGB", "L") and not opened.has_transparency_data
    media_type = _WEB_FORMATS.get(opened.format) if is_plain else None
    return _in_use.setdefault(digest, Image(digest, data, width, height, media_type))


def open_header(source: bytes | str) -> Any:
    """The PIL image in these bytes or at this path, not yet decoded. Raises `ValueError`."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            return PIL.Image.open(file, formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"the picture is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:
        raise ValueError(f"the file is damaged, or is none of {', '.join(FORMATS)}") from None


def _from_pixels(given: PIL.Image.Image) -> Image:
    load_pixels(given)
    try:
        pixels = as_shown(given)
    except Exception as error:
        raise ValueError(f"the PIL image is damaged or closed: {error}") from None
    # Hashing pixels is many times as fast as compressing them.
    name = f"{xxhash.xxh3_128_hexdigest(pixels.tobytes())} in {pixels.size}"
    if (known := _in_use.get(name)) is not None:
        return known
    image = _as_png(pixels)
    _check_bytes(len(image.data))
    return _in_use.setdefault(name, image)


def _as_png(pixels: PIL.Image.Image) -> Image:
    file = io.BytesIO()
    pixels.save(file, "PNG", compress_level=1, icc_profile=None)
    data = file.getvalue()
    digest = xxhash.xxh3_128_hexdigest(data)
    return _in_use.setdefault(digest, Image(digest, data, *pixels.size, "image/png"))


def as_shown(pixels: PIL.Image.Image) -> PIL.Image.Image:
    pixels = PIL.ImageOps.exif_transpose(pixels)
    if pixels.mode.startswith("I;16"):
        # Pillow's own conversion would make all but the darkest values white.
        pixels = pixels.convert("I").point(lambda value: value / 257 + 0.5)
    if pixels.has_transparency_data:
        white = PIL.Image.new("RGBA", pixels.size, "white")
        pixels = PIL.Image.alpha_composite(white, pixels.convert("RGBA"))
    return pixels.convert("RGB")


def _check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"the picture has {size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}")


def _check_pixels(size: tuple[int, int]) -> None:
    width, height = size
    if not width or not height:
        raise ValueError(f"the picture is empty, with {width} x {height} pixels")
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(
            f"the picture has {width:,} x {height:,} pixels, over the limit of {MAX_IMAGE_PIXELS:,}"
        )
