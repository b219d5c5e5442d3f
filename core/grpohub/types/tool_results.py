"""Finding the pictures in what a tool returns, wherever they are.

A result may echo the model's arguments. So a string is text, unless it is the data URI of an image
part, and none is ever taken for a path or a URL.
"""

import dataclasses
import os
import re
import reprlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import pydantic
import pydantic_core

from grpohub.types.content import (
    IMAGE_TYPES,
    MAX_IMAGES,
    TEXT_TYPES,
    Content,
    ContentPart,
    ImagePart,
    TextPart,
    to_content,
)
from grpohub.types.images import Image

_MARK = uuid.uuid4().hex
_MARKED = re.compile(f'"?{_MARK}([0-9]+);"?')
_IMAGE_URI = re.compile(r"data:image/(?!svg)")
_IMAGE_FILE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8|BM|II\*\0|MM\0\*", re.DOTALL)
_OTHER_MEDIA_TYPES = ("audio", "audio_url", "input_audio", "video", "video_url", "input_video")
_HINT_KEYS = {"type", "detail", "mimeType", "mime_type", "cache_control"}
"""The keys of a part that hold nothing for the model."""
_PRINTED_WHOLE = 1000
"""The size up to which NumPy prints an array whole."""


class ToolResult:
    """A result whose pictures are found but not yet decoded. Raises `ValueError`."""

    def __init__(self, result: Any, name: Callable[[int], str]) -> None:
        """`name` gives the string that takes the place of the picture with that index."""
        self.sources: list[Any] = []
        self._name = name
        self._value = self._named(result)
        items = self._value if isinstance(self._value, list | tuple) else [self._value]
        for item in items:
            _check_is_no_link(item)

    def to_json_data(self) -> Any:
        return pydantic_core.to_jsonable_python(self._value, fallback=self._as_string)

    def to_text(self) -> str:
        """A string or a list of parts as it is, and anything else as JSON."""
        value = self._value
        if isinstance(value, str):
            return value
        if value is None:
            return "Done."
        if (texts := _texts_of_parts(value)) is not None:
            return _joined(texts)
        return pydantic_core.to_json(value, fallback=self._as_string).decode()

    def decode(self) -> list[Image]:
        if (count := len(self.sources)) > MAX_IMAGES:
            raise ValueError(f"it has {count:,} pictures, over the limit of {MAX_IMAGES}")
        return [Image.of(source) for source in self.sources]

    def _named(self, value: Any, is_in_part: bool = False) -> Any:
        """The value with a name in place of each picture. Without any, it is the same object."""
        if isinstance(value, str) and is_in_part and _IMAGE_URI.match(value):
            return self._add(value)
        if isinstance(value, str | int | float | None):
            return value
        fields = _fields_of(value)
        source = _image_source(value) if fields is None else _source_of_part(fields)
        if source is not None:
            return self._add(source)
        count = len(self.sources)
        named = value
        if isinstance(value, list | tuple):
            named = [self._named(item) for item in value]
        elif fields is not None:
            is_in_part = is_in_part or _type_of(fields) in IMAGE_TYPES
            named = {key: self._named(item, is_in_part) for key, item in fields.items()}
        return named if len(self.sources) > count else value

    def _add(self, source: Any) -> str:
        self.sources.append(source)
        return self._name(len(self.sources) - 1)

    def _as_string(self, value: Any) -> Any:
        """For what JSON cannot hold, which may be a picture in a generator or the like."""
        return str(value) if (named := self._named(value)) is value else named


def mark(index: int) -> str:
    """A name for a picture that no text holds by chance, and that `with_images` finds."""
    return f"{_MARK}{index};"


def with_images(text: str, images: Sequence[Image], max_chars: int) -> Content:
    """`ToolResult.to_text`'s text with its pictures. Only the text is cut."""
    parts: list[ContentPart] = []
    room = max_chars
    for number, piece in enumerate(_MARKED.split(text)):
        if number % 2:
            parts.append(ImagePart(images[int(piece)]))
            continue
        if piece and room > 0:
            parts.append(TextPart(piece[:room]))
        room -= len(piece)
    if room < 0:
        parts.append(TextPart(f"[{-room:,} more characters cut]"))
    return to_content(parts)


def _image_source(value: Any) -> Any:
    """What `Image.of` takes, or None if the value is no picture."""
    if isinstance(value, bytes | bytearray):
        return value if _IMAGE_FILE.match(value) and not _is_utf8(value) else None
    if isinstance(value, np.ndarray):
        has_colours = value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))
        return PIL.Image.fromarray(value) if has_colours and value.size > _PRINTED_WHOLE else None
    return value if isinstance(value, PIL.Image.Image) else None


def _source_of_part(fields: Mapping[Any, Any]) -> Any:
    """The picture of a part that holds it, and does not only name it."""
    source = _media_of(fields)
    is_data_uri = isinstance(source, str) and source.startswith("data:")
    if not (is_data_uri or isinstance(source, bytes | os.PathLike)):
        source = _image_source(source)
    if source is not None:
        _check_is_image(fields)
    return source


def _check_is_no_link(item: Any) -> None:
    """In a list of parts, a path or a URL was meant to be shown. Deeper down, it is data."""
    fields = _fields_of(item) or {}
    if (source := _media_of(fields)) is not None:
        _check_is_image(fields)
        raise ValueError(
            f"a picture is a PIL image, bytes or a pathlib.Path here, not {reprlib.repr(source)}. "
            "A string might come from the model, so it is neither read as a path nor fetched"
        )


def _check_is_image(part: Mapping[Any, Any]) -> None:
    if (kind := part["type"]) not in IMAGE_TYPES:
        raise ValueError(f"a part is of the type {kind!r}, and audio and video are not supported")


def _media_of(fields: Mapping[Any, Any]) -> Any:
    """A part has nothing but its media. A record that says more is data, such as a search hit."""
    kind = _type_of(fields)
    if kind not in (*IMAGE_TYPES, *_OTHER_MEDIA_TYPES):
        return None
    payload = _payload(fields)
    if payload.keys() == {"data"} and fields.keys() & {"mimeType", "mime_type"}:
        # This is how MCP writes a part.
        return f"data:;base64,{payload['data']}"
    if len(payload) != 1:
        return None
    ((key, source),) = payload.items()
    if key == "source" and isinstance(source, Mapping) and _type_of(source) == "base64":
        # This is how Anthropic writes one.
        return f"data:;base64,{source.get('data')}"
    if key in (kind, kind.removeprefix("input_"), "image_url") or isinstance(source, os.PathLike):
        return source.get("url", source) if isinstance(source, Mapping) else source
    return None


def _type_of(fields: Mapping[Any, Any]) -> str:
    return kind if isinstance(kind := fields.get("type"), str) else ""


def _texts_of_parts(value: Any) -> list[str] | None:
    """None unless the value is a list of parts, among which there may be plain strings."""
    if not isinstance(value, list | tuple):
        return None
    texts = []
    has_part = False
    for item in value:
        text = item if isinstance(item, str) else _text_of_part(item)
        if text is None:
            return None
        has_part = has_part or text is not item or text.startswith(_MARK)
        texts.append(text)
    return texts if has_part else None


def _text_of_part(item: Any) -> str | None:
    fields = _fields_of(item) or {}
    is_part = _type_of(fields) in TEXT_TYPES and _payload(fields).keys() == {"text"}
    return fields["text"] if is_part and isinstance(fields["text"], str) else None


def _joined(texts: list[str]) -> str:
    """Line breaks go only between texts, as in any other message."""
    return re.sub(f"\n?({_MARK}[0-9]+;)\n?", r'"\1"', "\n".join(texts))


def _payload(part: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: item for key, item in part.items() if key not in _HINT_KEYS and item is not None}


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, pydantic.BaseModel):
        # Dumping leaves out the fields that the model's class excludes.
        return value.model_dump(by_alias=True, warnings=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_utf8(data: bytes | bytearray) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
