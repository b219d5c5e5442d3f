"""The pictures that a judge is shown."""

import base64
import io
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from grpohub_rewards.judges.verdicts import Picture

IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_URI = re.compile(r"data:image/(?!svg)[\w.+-]+;base64,")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def picture_of(part: Mapping[str, Any]) -> Picture:
    """The picture of a message's image part, which may name a file."""
    return _picture(_source_of(part))


def picture_in(value: Any) -> Picture | None:
    """The picture that this value of a task's data holds. A string that names one is text."""
    if is_image_part(value):
        value = _source_of(value)
        if isinstance(value, Path):
            return _picture(value)
    # A data set's row holds an undecoded picture as its bytes and path.
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, bytes):
        return Picture(value) if _size(value) else None
    is_data_uri = isinstance(value, str) and _IMAGE_URI.match(value)
    return _picture(value) if is_data_uri or isinstance(value, Image.Image) else None


def pixels_of(picture: Picture) -> Image.Image:
    """As the policy sees a picture: upright, and on white where it is transparent."""
    pixels = ImageOps.exif_transpose(Image.open(io.BytesIO(picture.data)))
    if pixels.mode.startswith("I;16"):
        pixels = pixels.convert("I").point(lambda value: value / 257 + 0.5)
    white = Image.new("RGBA", pixels.size, "white")
    return Image.alpha_composite(white, pixels.convert("RGBA")).convert("RGB")


def blank_picture(picture: Picture) -> Picture:
    """A white one of the same size, which the environment chose, as it did an unreadable format."""
    size = _size(picture.data)
    return picture if size is None else _as_png(Image.new("RGB", size, "white"))


def area_of(picture: Picture) -> int:
    return math.prod(_size(picture.data) or (0,))


def _source_of(part: Mapping[str, Any]) -> Any:
    source = part.get("image") or part.get("image_url") or part.get("url") or part.get("path")
    return source.get("url", source) if isinstance(source, Mapping) else source


def _picture(source: Any) -> Picture:
    if isinstance(source, Image.Image):
        return _as_png(source.convert("RGB") if source.mode in ("CMYK", "YCbCr") else source)
    if isinstance(source, bytes | bytearray):
        return Picture(bytes(source))
    if isinstance(source, str) and source.startswith("data:"):
        return Picture(base64.b64decode(source.partition(",")[2]))
    return Picture(Path(source).expanduser().read_bytes())


def _as_png(pixels: Image.Image) -> Picture:
    file = io.BytesIO()
    ImageOps.exif_transpose(pixels).save(file, "PNG")
    return Picture(file.getvalue())


def _size(data: bytes) -> tuple[int, int] | None:
    try:
        return Image.open(io.BytesIO(data)).size
    except OSError:
        return None
