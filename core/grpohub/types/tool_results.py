"""Finding the pictures in what a tool returns, wherever they are and in whichever form.

A result may echo the model's arguments, so no string in it is ever taken for a path or a URL.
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
_DATA_URI = re.compile(r"data:image/(?!svg)[\w.+-]+;base64,[A-Za-z0-9+/=\s]+")
_BASE64_PNG_OR_JPEG = re.compile(r"(?:iVBORw0KGgo|/9j/)[A-Za-z0-9+/=\s]{64,}")
_OTHER_MEDIA_TYPES = ("audio", "audio_url", "input_audio", "video", "video_url", "input_video")
_HINT_KEYS = {"type", "detail", "mimeType", "mime_type", "cache_control"}
"""The keys of a part that hold nothing for the model."""
_PRINTED_WHOLE = 1000
"""The size up to which NumPy prints an array whole."""


class ToolResult:
    """A result whose pictures are found but not yet decoded. Raises `ValueError`."""

    def __init__(self, result: Any, name: Callable[[int], str] = lambda n: f"{_MARK}{n};") -> None:
        """`name` gives the string that takes the place of the picture with that index."""
        self.sources: list[Any] = []
        self._name = name
        self._value = self._named(result)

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

    def _named(self, value: Any) -> Any:
        """The value with a name in place of each picture. Without any, it is the same object."""
        if isinstance(value, int | float | None):
            return value
        if (source := _image_source(value)) is not None:
            self.sources.append(source)
            return self._name(len(self.sources) - 1)
        count = len(self.sources)
        named = value
        if isinstance(value, list | tuple):
            named = [self._named(item) for item in value]
        elif (fields := _fields_of(value)) is not None:
            named = {key: self._named(item) for key, item in fields.items()}
        return named if len(self.sources) > count else value

    def _as_string(self, value: Any) -> Any:
        """For what JSON cannot hold, which may be a picture in a generator or the like."""
        return str(value) if (named := self._named(value)) is value else named


def with_images(text: str, images: Sequence[Image], max_chars: int) -> Content:
    """`ToolResult.to_text`'s text with its pictures. Only the text is cut."""
    parts: list[ContentPart] = []
    room = max_chars
    for number, piece in enumerate(_MARKED.split(text)):
        if number % 2:
            parts.append(ImagePart(images[int(piece)]))
            continue
        if piece and room > 0:
            parts.append(TextPart(piece[: min(room, len(piece))]))
        room -= len(piece)
    if room < 0:
        parts.append(TextPart(f"[{-room:,} more characters cut]"))
    return to_content(parts)


def _image_source(value: Any) -> Any:
    """What `Image.of` takes, or None if the value is no picture."""
    if isinstance(value, str):
        if _BASE64_PNG_OR_JPEG.fullmatch(value):
            return f"data:;base64,{value}"
        return value if _DATA_URI.fullmatch(value) else None
    if isinstance(value, PIL.Image.Image):
        return value
    if isinstance(value, bytes | bytearray):
        return None if _is_utf8(value) else value
    if isinstance(value, np.ndarray):
        has_colours = value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))
        return PIL.Image.fromarray(value) if has_colours and value.size > _PRINTED_WHOLE else None
    fields = _fields_of(value)
    return None if fields is None else _source_of_part(fields)


def _source_of_part(fields: Mapping[Any, Any]) -> Any:
    """A part has nothing but its picture. A record that says more is data, such as a search hit."""
    kind = fields.get("type")
    if not isinstance(kind, str) or kind not in (*IMAGE_TYPES, *_OTHER_MEDIA_TYPES):
        return None
    payload = _payload(fields)
    if payload.keys() == {"data"} and fields.keys() & {"mimeType", "mime_type"}:
        # This is how MCP writes a part.
        source = f"data:;base64,{payload['data']}"
    elif len(payload) == 1 and payload.keys() <= {kind, kind.removeprefix("input_"), "image_url"}:
        (source,) = payload.values()
    else:
        return None
    if kind in _OTHER_MEDIA_TYPES:
        raise ValueError(f"a part is of the type {kind!r}, and audio and video are not supported")
    if isinstance(source, Mapping):
        source = source.get("url", source)
    is_data_uri = isinstance(source, str) and source.startswith("data:")
    if is_data_uri or isinstance(source, os.PathLike | bytes):
        return source
    if (found := _image_source(source)) is None:
        raise ValueError(
            f"a picture is a PIL image, bytes or a pathlib.Path here, not {reprlib.repr(source)}. "
            "A string might come from the model, so it is neither read as a path nor fetched"
        )
    return found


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
    kind = fields.get("type")
    is_part = isinstance(kind, str) and kind in TEXT_TYPES and _payload(fields).keys() == {"text"}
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
