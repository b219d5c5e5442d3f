"""A server's observations as what the model sees: text, and the pictures that they hold."""

import base64
import io
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

import grpohub as gh
from grpohub_openenv.client import Json

SMALLEST_SCREEN = 32 * 32
"""A grid of fewer triples may be symbols, and its JSON is short enough to read."""
_ENCODED_IMAGE = re.compile(
    r"(?:data:image/(?!svg)[\w.+-]+;base64,|(?=iVBORw0KGgo|/9j/))([A-Za-z0-9+/=\s]{64,})"
)


class Shown(NamedTuple):
    text: str
    """It has `[picture N]` where each picture was."""
    images: list[Any]

    def content(self) -> str | list[Json]:
        if not self.images:
            return self.text
        images = ({"type": "image", "image": image} for image in self.images)
        return [{"type": "text", "text": self.text}, *images]


def show_observation(observation: Json, hidden: Collection[str]) -> Shown:
    """An observation as JSON, without its hidden and empty fields."""
    fields = {k: v for k, v in observation.items() if k not in hidden and v not in (None, {})}
    images: list[Any] = []
    return Shown(json.dumps(_without_images(fields, images), ensure_ascii=False), images)


def show_mcp_result(observation: Json, hidden: Collection[str]) -> Shown:
    """The content of an MCP result, which also holds the same value in two other forms."""
    result = observation.get("result")
    images: list[Any] = []
    if isinstance(result, str):
        return Shown(_without_images(result, images), images)
    parts = result.get("content") if isinstance(result, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        texts = [_mcp_text(part, images) for part in parts]
        return Shown("\n".join(texts) if texts else "Done.", images)
    return show_observation(observation, hidden)


def _mcp_text(part: Json, images: list[Any]) -> str:
    fields = part.get("resource") or part
    if "text" in fields:
        return _without_images(fields["text"], images)
    encoded = fields.get("data") or fields.get("blob")
    if encoded is None:
        return json.dumps({k: v for k, v in part.items() if v is not None}, ensure_ascii=False)
    media_type = str(fields.get("mimeType") or fields.get("mime_type"))
    if not media_type.startswith("image/"):
        raise gh.UsageError(
            f"a tool of the OpenEnv server returned {media_type:.80}, but the policy takes only "
            "text and pictures."
        )
    return _add(f"data:{media_type};base64,{encoded}", images)


def _without_images(value: Any, images: list[Any]) -> Any:
    """The value with a label in place of each picture, which is added to `images`."""
    if isinstance(value, str) and (file := _image_file(value)):
        return _add(file, images)
    if isinstance(value, dict):
        return {key: _without_images(item, images) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if (screen := _screen(value)) is not None:
        return _add(screen, images)
    return [_without_images(item, images) for item in value]


def _image_file(text: str) -> bytes | None:
    """A server may echo the model's text, so what only starts as a picture does is text."""
    if not (encoded := _ENCODED_IMAGE.fullmatch(text)):
        return None
    # Pillow raises errors of many kinds on what is no whole file.
    try:
        file = base64.b64decode(encoded[1])
        PIL.Image.open(io.BytesIO(file)).verify()
    except Exception:
        return None
    return file


def _screen(rows: list[Any]) -> PIL.Image.Image | None:
    """The picture, if these are rows of RGB pixels."""
    if not rows or not isinstance(rows[0], list):
        return None
    try:
        pixels = np.array(rows)
    except ValueError:
        return None
    if pixels.shape[2:] != (3,) or pixels.dtype.kind != "i" or pixels.size < 3 * SMALLEST_SCREEN:
        return None
    is_in_range = pixels.min() >= 0 and pixels.max() <= 255
    return PIL.Image.fromarray(pixels.astype(np.uint8)) if is_in_range else None


def _add(image: Any, images: list[Any]) -> str:
    images.append(image)
    return f"[picture {len(images)}]"
