"""Pictures on their way through a chat template.

Until the template renders it, a message's content is one string with a mark at each picture. The
template writes its family's marker there, which then becomes the tokens that the processor gives.
"""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Protocol

from grpohub.chat.codec import unique_mark
from grpohub.chat.protocol import RefusedMessages
from grpohub.types.content import ContentPart, ImagePart, TextPart
from grpohub.types.images import Image
from grpohub.types.messages import Message
from grpohub.types.model_input import ImageSpan, ModelInput

IMAGE_MARK = unique_mark()


class ImageTokens(NamedTuple):
    """What a model's processor makes of one picture."""

    image: Image
    """The picture, scaled down if it was too large."""
    text: str
    """What takes the marker's place."""
    ids: list[int]
    """The ids of that text from its first placeholder token through its last."""


class ImageTokenizer(Protocol):
    @property
    def marker(self) -> str:
        """The control token that a chat template writes once for each picture."""
        ...

    def tokenize(self, image: Image) -> ImageTokens:
        """Raises `RefusedMessages` if the model cannot take the picture."""
        ...


class LazyImageTokenizer:
    """An `ImageTokenizer` that is unpickled when it is first used, since that imports torch."""

    def __init__(self, images: ImageTokenizer) -> None:
        self._pickled = pickle.dumps(images)

    @functools.cached_property
    def _built(self) -> ImageTokenizer:
        return pickle.loads(self._pickled)

    @property
    def marker(self) -> str:
        return self._built.marker

    def tokenize(self, image: Image) -> ImageTokens:
        return self._built.tokenize(image)


class TextOnly:
    """The `ImageTokenizer` of a policy that cannot see, for this reason."""

    def __init__(self, reason: str) -> None:
        self._refusal = f"a message has a picture, but {reason}."

    @property
    def marker(self) -> NoReturn:
        raise RefusedMessages(self._refusal)

    def tokenize(self, image: Image) -> NoReturn:
        raise RefusedMessages(self._refusal)


TEXT_MODEL = TextOnly(
    "the model reads only text. Choose a vision-language model, such as "
    "HuggingFaceTB/SmolVLM-256M-Instruct"
)


def with_image_marks(message: Message) -> Message:
    """The message as text alone, with a mark in place of each picture."""
    if not message.images:
        return message
    texts = (IMAGE_MARK if isinstance(p, ImagePart) else p.text for p in message.content)
    others = (part for part in message.parts if not isinstance(part, ContentPart))
    return replace(message, parts=(TextPart("".join(texts)), *others))


def as_template_parts(content: str) -> list[dict[str, Any]]:
    """Content with marks, as the list of parts that a multimodal chat template reads."""
    first, *others = content.split(IMAGE_MARK)
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


class InputBuilder:
    """Appends rendered text and sampled ids to an input, and notes where its pictures are."""

    def __init__(
        self,
        start: ModelInput,
        pictures: Sequence[ImageTokens],
        images: ImageTokenizer,
        encode: Callable[..., list[int]],
    ) -> None:
        """`pictures` has all of the conversation's, in order. `encode` is `Codec.encode`."""
        self._ids = list(start.ids)
        self._spans = list(start.images)
        self._pictures = pictures
        self._images = images
        self._encode = encode

    def add_sampled(self, ids: Iterable[int]) -> None:
        self._ids += ids

    def add_text(self, text: str) -> None:
        waiting = self._pictures[len(self._spans) :]
        pieces = text.split(self._images.marker) if waiting else [text]
        pictures = waiting[: len(pieces) - 1]
        # The text is encoded whole, because line breaks around a picture may merge with others.
        pairs = zip(pictures, pieces[1:], strict=True)
        expanded = pieces[0] + "".join(picture.text + piece for picture, piece in pairs)
        place = len(self._ids)
        self._ids += self._encode(expanded, continues=bool(self._ids))
        for picture in pictures:
            self._spans.append(self._find(picture, place))
            place = self._spans[-1].end

    def build(self) -> ModelInput:
        if self._spans and self._spans[-1].end == len(self._ids):
            raise RefusedMessages("the model's chat template ends a prompt with a picture.")
        return ModelInput(self._ids, tuple(self._spans))

    def _find(self, picture: ImageTokens, after: int) -> ImageSpan:
        """No other placeholder can be in encoded text, because the codec has escaped those."""
        placeholder = picture.ids[0]
        start = self._ids.index(placeholder, after) if placeholder in self._ids[after:] else after
        end = start + len(picture.ids)
        if self._ids[start:end] != picture.ids:
            raise RefusedMessages("the model's tokenizer and processor disagree about a picture.")
        return ImageSpan(picture.image, start, end)
