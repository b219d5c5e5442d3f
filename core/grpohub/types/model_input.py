"""What a model reads: a sampler's prompt, or a sequence to train on."""

import struct
from dataclasses import dataclass
from functools import cached_property

from grpohub.types.images import Image

KEY_BYTES_PER_TOKEN = 8


@dataclass(frozen=True)
class ImageSpan:
    """The tokens that stand for a picture, from its first placeholder token through its last.

    Some families put other tokens among the placeholders, such as one after each row.
    """

    image: Image
    """The picture as the model's processor gets it, within `vision.max_pixels`."""
    start: int
    end: int


@dataclass(frozen=True)
class ModelInput:
    """A sequence of token ids, and its pictures. Its list is shared, so nothing may change it."""

    ids: list[int]
    images: tuple[ImageSpan, ...] = ()
    """In order. A placeholder token outside these, which the model sampled, is a plain token."""

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, ids: list[int]) -> "ModelInput":
        """This input with more tokens of text after it."""
        return ModelInput(self.ids + ids, self.images)

    def without_last_token(self) -> "ModelInput":
        """The part that the model must run on to predict every token."""
        return ModelInput(self.ids[:-1], self.images)

    def starts_with(self, other: "ModelInput") -> bool:
        has_images = self.images[: len(other.images)] == other.images
        return has_images and self.ids[: len(other)] == other.ids

    @cached_property
    def key(self) -> bytes:
        """What the prefix tree and the KV cache know this input by, with 8 bytes for each token.

        Two inputs share their computation as far as their keys agree. So the key must cover all
        that the model sees at each position.
        """
        # Bytes hash and compare at the speed of C, and big-endian ones sort as the ids do.
        key = bytearray(struct.pack(f">{len(self.ids)}q", *self.ids))
        for span in self.images:
            # The highest bit is set, so that a picture's key is never a token's.
            token = (int(span.image.digest[:16], 16) | 1 << 63).to_bytes(KEY_BYTES_PER_TOKEN)
            place = slice(span.start * KEY_BYTES_PER_TOKEN, span.end * KEY_BYTES_PER_TOKEN)
            key[place] = token * (span.end - span.start)
        return bytes(key)
