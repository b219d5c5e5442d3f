"""An episode's attachments, in a form that is safe to put in a page."""

import base64
import io
from pathlib import Path
from typing import Literal

from PIL import Image

MAX_TEXT_CHARACTERS = 20_000
PICTURE_SIDE = 256
MAX_PIXELS = 25_000_000

Kind = Literal["picture", "text", "other"]


def read_attachment(run: Path, name: str, media_type: str) -> tuple[Kind, str]:
    """A picture as base64 PNG, or plain text. Of anything else, only the media type."""
    path = (run / name).resolve()
    if path.parent != (run / "attachments").resolve():
        return "other", media_type
    try:
        if media_type == "text/plain":
            return "text", _text(path)
        return "picture", _picture(path)
    except (OSError, ValueError, Image.DecompressionBombError):
        return "other", media_type


def _text(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_TEXT_CHARACTERS)
        return text + "\n(the rest is left out)" if file.read(1) else text


def _picture(path: Path) -> str:
    """A thumbnail as base64 PNG. It is encoded anew, so that only its pixels reach the page."""
    with Image.open(path, formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError("the picture is too large to decode")
        small = image.convert("RGBA")
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    png = io.BytesIO()
    small.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()
