"""Pictures in the messages for an OpenAI-compatible endpoint."""

from collections.abc import Sequence
from typing import Any

import PIL.Image

from grpohub.types.content import source_of
from grpohub.types.image_parts import image_parts, map_image_parts
from grpohub.types.images import Image
from grpohub.types.messages import MessageDict

SMALL_SIZE = (64, 64)


def image_url_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image.to_data_uri()}}


def with_data_uris(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """The messages with each `image` part as OpenAI writes it. Raises `ValueError`."""

    def convert(part: Any) -> Any:
        source = source_of(part) if part["type"] == "image" else None
        return part if source is None else image_url_part(Image.of(source))

    return map_image_parts(convert, messages)


def with_blank_images(
    short: Sequence[MessageDict], messages: Sequence[MessageDict]
) -> list[MessageDict]:
    """`short`, which is the messages with next to no text, with a blank for each of their pictures.

    The first blank has the size of the largest picture. The others are small, so that they do not
    fill a context.
    """
    sizes = [max(map(_size, image_parts(messages)), key=lambda size: size[0] * size[1])]

    def blank() -> dict[str, Any]:
        size = sizes.pop() if sizes else SMALL_SIZE
        return image_url_part(Image.of(PIL.Image.new("RGB", size, "white")))

    blanked = []
    for copy, message in zip(short, messages, strict=True):
        if blanks := [blank() for _ in image_parts([message])]:
            copy = {**copy, "content": [*blanks, {"type": "text", "text": copy["content"]}]}
        blanked.append(copy)
    return blanked


def _size(part: Any) -> tuple[int, int]:
    """The size of a picture that is in the request itself. One at a URL is the server's to read."""
    source = source_of(part)
    try:
        image = Image.of(source) if str(source).startswith("data:") else None
    except ValueError:
        image = None
    return SMALL_SIZE if image is None else (image.width, image.height)
