"""A message's content, which is a string or a list of parts: text and pictures."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import PIL.Image

from grpohub.types.images import Image

MAX_IMAGES = 256
"""The most pictures in one message."""
TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image", "image_url", "input_image")

Content = str | list[dict[str, Any]]


@dataclass(frozen=True)
class TextPart:
    text: str


@dataclass(frozen=True)
class ImagePart:
    image: Image


ContentPart = TextPart | ImagePart


def parse_content(content: Any, reads_files: bool = True) -> list[ContentPart]:
    """The parts, with neighbouring texts joined by line breaks. Raises `ValueError`.

    Without `reads_files`, a picture that is given as a string must be a data URI.
    """
    if isinstance(content, str):
        return [TextPart(content)]
    if not isinstance(content, list | tuple):
        raise ValueError(f"content is a string or a list of parts, not {reprlib.repr(content)}")
    if (count := sum(_type_of(part) in IMAGE_TYPES for part in content)) > MAX_IMAGES:
        raise ValueError(f"a message has {count:,} pictures, over the limit of {MAX_IMAGES}")
    parts: list[ContentPart] = []
    texts: list[str] = []
    for part in content:
        kind = _type_of(part)
        if kind in TEXT_TYPES and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind in IMAGE_TYPES:
            parts += _joined(texts)
            parts.append(ImagePart(_image_of(part, reads_files)))
            texts = []
        else:
            raise ValueError(_refusal(kind))
    return parts + _joined(texts) or [TextPart("")]


def to_content(parts: Iterable[ContentPart]) -> Content:
    """A string, unless there are pictures. Each of those is then the bytes of its file."""
    parts = list(parts)
    if not any(isinstance(part, ImagePart) for part in parts):
        return "\n".join([part.text for part in parts if isinstance(part, TextPart)])
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image", "image": part.image.data}
        for part in parts
    ]


def text_of(content: Any) -> str:
    """The text in a message's content. It opens no picture, and takes content that is unchecked."""
    if not isinstance(content, list | tuple):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") for part in content if _type_of(part) in TEXT_TYPES)
    return "\n".join(text for text in texts if isinstance(text, str))


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else type(part).__name__


def _joined(texts: list[str]) -> list[ContentPart]:
    return [TextPart("\n".join(texts))] if any(texts) else []


def source_of(part: Mapping[str, Any]) -> Any:
    """What an image part gives as its picture, or None."""
    # transformers' own examples give a picture under `url` or `path` too.
    sources = (part.get(key) for key in ("image", "image_url", "url", "path"))
    source = next((source for source in sources if source is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _image_of(part: Mapping[str, Any], reads_files: bool) -> Image:
    source = source_of(part)
    is_data_uri = isinstance(source, str) and source.startswith("data:")
    if not (reads_files or is_data_uri or isinstance(source, bytes | PIL.Image.Image)):
        raise ValueError(
            f"a picture must be a data URI here, not {reprlib.repr(source)}: no path is read and "
            "no URL is fetched"
        )
    return Image.of(source)


def _refusal(kind: Any) -> str:
    if kind in TEXT_TYPES:
        return "a text part needs a string as its `text`"
    name = reprlib.repr(kind)
    if "audio" in name or "video" in name:
        return f"a part is of the type {name}, and audio and video are not supported"
    return f"a part is of the type {name}, but the policy takes only `text` and `image` parts"
