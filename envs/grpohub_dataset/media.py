"""Telling pictures, audio and video from text, without decoding any."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import PIL.Image

from grpohub_dataset import limits
from grpohub_dataset.image_store import StoredImage

Kind = Literal["image", "unsupported"]

NO_AUDIO_OR_VIDEO = "audio and video are not supported"
IMAGE_PARTS = ("image", "image_url", "input_image")
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "src", "path")
"""Where an object has its picture. The hub's `path` is only a label if there are `bytes` too."""
IMAGE_SUFFIX = r"\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic)"
IMAGE_BYTES = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}", re.DOTALL
)
BASE64_IMAGE = ("iVBORw0KGgo", "/9j/4", "/9j/2", "R0lGODlh", "R0lGODdh")
LONGEST_FILE_NAME = 2000

_ENCODED_IMAGE = (*(f"data:image/{kind}" for kind in ("png", "jp", "gif", "webp")), *BASE64_IMAGE)
_ENCODED_OTHER = ("data:audio/", "data:video/")
_ENCODED = (*_ENCODED_IMAGE, *_ENCODED_OTHER)
_OTHER_BYTES = re.compile(
    rb"RIFF.{4}(WAVE|AVI )|ID3[\2-\4]|fLaC|OggS|.{4}ftyp(?!avi|hei)|\x1aE\xdf\xa3", re.DOTALL
)
_OTHER_SUFFIX = r"\.(?:mp[34]|m4[av]|mov|avi|mkv|webm|wav|flac|ogg|opus)"
_IMAGE_NAME = re.compile(r"image|img|picture|photo|figure|diagram|screenshot", re.IGNORECASE)
_OTHER_NAME = re.compile(r"video|audio", re.IGNORECASE)
_FILE = re.compile(rf"""(?:({IMAGE_SUFFIX})|{_OTHER_SUFFIX})["'\]}};,\s]*$""", re.IGNORECASE)


def find_media(name: str, value: Any, skipped: Collection[int] = (), depth: int = 1) -> Kind | None:
    """The kind of the first media in a cell, apart from the objects whose ids are `skipped`.

    Raises ValueError if the cell nests too deeply to tell.
    """
    if id(value) in skipped:
        return None
    if isinstance(value, str):
        if value.startswith(_ENCODED):
            return embedded_kind(value)
        # The name alone is not enough, because `image` may be a container's.
        if (named := _kind_of_name(name)) is None:
            return None
        return file_kind(value) or (named if is_url(value) else None)
    if isinstance(value, bytes):
        return embedded_kind(value) or (_kind_of_name(name) if value else None)
    if not isinstance(value, list | dict):
        return "image" if isinstance(value, StoredImage) else None
    if depth > limits.MAX_DEPTH:
        raise ValueError(f"the row nests too deeply, over {limits.MAX_DEPTH} levels")
    if isinstance(value, list):
        items = [(name, item) for item in value]
    elif is_hub_media(value):
        found = embedded_kind(value["bytes"]) or file_kind(str(value["path"]))
        return found or _kind_of_name(name) or "image"
    elif name == "content" and value.get("type") in IMAGE_PARTS and source_of(value):
        return "image"
    else:
        items = [(name if k in ("url", "src", "path") else str(k), v) for k, v in value.items()]
    for key, item in items:
        if kind := find_media(key, item, skipped, depth + 1):
            return kind
    return None


def is_plain_text(name: str, cell: Any) -> bool:
    """A quick test that clears most cells of a text dataset of being or naming media."""
    if type(cell) is not str:
        return type(cell) is int
    return not (cell.startswith(_ENCODED) or _kind_of_name(name) or file_kind(cell))


def embedded_kind(value: Any) -> Kind | None:
    """The kind of media that this value is itself, as opposed to naming a file of it."""
    if isinstance(value, str) and value.startswith(_ENCODED):
        return "image" if value.startswith(_ENCODED_IMAGE) else "unsupported"
    if isinstance(value, bytes) and _OTHER_BYTES.match(value):
        return "unsupported"
    is_image_file = isinstance(value, bytes) and IMAGE_BYTES.match(value)
    return "image" if is_image_file or isinstance(value, StoredImage | PIL.Image.Image) else None


def file_kind(text: str) -> Kind | None:
    """The kind of media that the text ends with a suffix of."""
    end = text[-20:]
    found = "." in end and len(text) < LONGEST_FILE_NAME and _FILE.search(end)
    if not found:
        return None
    return "image" if found[1] else "unsupported"


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def is_hub_media(value: Any) -> bool:
    """Whether this is how the hub stores an Image: its bytes, or else only its path."""
    if not isinstance(value, dict) or value.keys() != {"bytes", "path"}:
        return False
    return not isinstance(value["bytes"], int) and bool(value["bytes"] or value["path"])


def source_of(value: Mapping[str, Any]) -> Any:
    """The picture or the path in an object, such as a content part. None if it has neither."""
    source = next(filter(None, map(value.get, SOURCE_KEYS)), None)
    return source_of(source) if isinstance(source, dict) else source


def without_embedded(value: Any) -> Any:
    """The value with None in place of the media in it. Paths stay."""
    if isinstance(value, bytes) or embedded_kind(value) or is_hub_media(value):
        return None
    if isinstance(value, list):
        return list(map(without_embedded, value))
    if isinstance(value, dict):
        return {key: without_embedded(item) for key, item in value.items()}
    return value


@functools.lru_cache(1024)
def _kind_of_name(name: str) -> Kind | None:
    if _IMAGE_NAME.search(name):
        return "image"
    return "unsupported" if _OTHER_NAME.search(name) else None
