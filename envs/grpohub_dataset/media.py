"""Refusing images, since a task that needs one cannot be solved from its text alone."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from grpohub_dataset import limits

NO_VISION = "vision policies are not supported"

_IMAGE_PARTS = ("image", "image_url", "input_image", "video", "video_url")
_IMAGE_BYTES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*", re.DOTALL)
_INLINE_IMAGE = ("data:image/png", "data:image/jp", "data:image/gif", "data:image/webp")
_BASE64_IMAGE = ("iVBORw0KGgo", "/9j/4")
_ENCODED_IMAGE = (*_INLINE_IMAGE, *_BASE64_IMAGE)
_IMAGE_NAME = re.compile(r"image|img|picture|photo|figure|diagram|screenshot|video", re.IGNORECASE)
# The name alone is not enough, because `image` may be a container's.
_IMAGE_FILE = re.compile(
    r"""^https?://|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4)["'\]}\s]*$""", re.IGNORECASE
)
_LONGEST_FILE_NAME = 2000


def refuse_images(row: Mapping[str, Any]) -> None:
    """Raise ValueError if the row holds an image, or nests too deeply to tell."""
    for column, value in row.items():
        if _holds_image(column, value, 1):
            raise ValueError(
                f"the column {column!r} holds images or other media, and {NO_VISION}; remove it "
                "if the tasks can be solved without them"
            )


def _holds_image(name: str, value: Any, depth: int) -> bool:
    if isinstance(value, str):
        if value.startswith(_ENCODED_IMAGE):
            return True
        may_be_file = _is_image_name(name) and len(value) < _LONGEST_FILE_NAME
        return bool(may_be_file and _IMAGE_FILE.search(value))
    if isinstance(value, bytes):
        return bool(_IMAGE_BYTES.match(value) or (value and _is_image_name(name)))
    if not isinstance(value, list | dict):
        return False
    if depth > limits.MAX_DEPTH:
        raise ValueError(f"the row nests too deeply, over {limits.MAX_DEPTH} levels")
    if isinstance(value, list):
        return any(_holds_image(name, item, depth + 1) for item in value)
    if _is_hub_media(value) or (name == "content" and value.get("type") in _IMAGE_PARTS):
        return True
    return any(
        _holds_image(name if key in ("url", "src", "path") else str(key), item, depth + 1)
        for key, item in value.items()
    )


@functools.lru_cache(1024)
def _is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def _is_hub_media(value: dict[str, Any]) -> bool:
    """Whether this is how the hub stores an Image: its bytes, or else only its path."""
    if value.keys() != {"bytes", "path"} or isinstance(value["bytes"], int):
        return False
    return bool(value["bytes"] or value["path"])
