"""Pictures in an episode's line, where each is a reference to a file of the run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import PIL.Image

from grpohub.types.content import source_of
from grpohub.types.episode import Attachment
from grpohub.types.image_parts import map_image_parts
from grpohub.types.images import Image, open_header
from grpohub.types.messages import MessageDict


class ImageStore:
    """Replaces the pictures in messages. It holds each one that it meets, so it serves one file."""

    def __init__(self, save: Callable[[Attachment], Mapping[str, str]]) -> None:
        self._save = save
        self._references: dict[Image, dict[str, str]] = {}

    def stored(self, messages: Sequence[MessageDict]) -> list[MessageDict]:
        return [
            {key: value if key == "content" else self._extra(value) for key, value in each.items()}
            for each in map_image_parts(self._part, messages)
        ]

    def _part(self, part: Any) -> dict[str, str]:
        return self._reference(Image.of(source_of(part)))

    def _extra(self, value: Any) -> Any:
        """An environment may keep a picture under a key of its own, which no model sees."""
        if isinstance(value, Mapping):
            return {key: self._extra(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._extra, value))
        if not isinstance(value, PIL.Image.Image | bytes):
            return value
        try:
            return self._reference(Image.of(value))
        except ValueError:
            return value

    def _reference(self, image: Image) -> dict[str, str]:
        if image not in self._references:
            saved = self._save(Attachment(image.data, _media_type(image)))
            self._references[image] = {"type": "image", **saved}
        return self._references[image]


def _media_type(image: Image) -> str:
    if image.media_type is not None:
        return image.media_type
    kind = open_header(image.data).format
    # Pillow has this name for a JPEG with a second frame.
    return "image/jpeg" if kind == "MPO" else PIL.Image.MIME[str(kind)]
