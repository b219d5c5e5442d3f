"""A run's attachments and pictures, in a form that is safe to put in a page."""

import base64
import io
import warnings
from pathlib import Path

import PIL.Image

from grpohub.types.images import FORMATS, MAX_IMAGE_PIXELS, as_shown

MAX_TEXT_CHARACTERS = 20_000
PICTURE_SIDE = 512
MAX_PNG_BYTES = 16_000
"""A drawing stays sharp as a small PNG. Past this size, a JPEG is many times as small."""


def read_text(path: Path) -> tuple[str, bool] | None:
    """The start of the file's text, and whether there is more."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(MAX_TEXT_CHARACTERS), bool(file.read(1))
    except OSError:
        return None


def read_picture(path: Path) -> str | None:
    """A small copy as a data URI. It is encoded anew, so that only its pixels reach the page."""
    # Pillow raises errors of many kinds on a damaged file.
    try:
        with warnings.catch_warnings(action="ignore"), PIL.Image.open(path, "r", FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                return None
            # This lets a large JPEG be decoded at a fraction of its size.
            image.draft(None, (PICTURE_SIDE, PICTURE_SIDE))
            small = as_shown(image)
    except Exception:
        return None
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    small.info.clear()
    encoded = {kind: _encoded(small, kind) for kind in ("png", "jpeg")}
    is_sharp = len(encoded["png"]) <= max(MAX_PNG_BYTES, len(encoded["jpeg"]))
    kind = "png" if is_sharp else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encoded[kind]).decode()}"


def _encoded(pixels: PIL.Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    pixels.save(file, kind)
    return file.getvalue()
