"""Counting the tokens of texts and pictures, without the model's weights."""

import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpohub.chat.images import TEXT_MODEL, ImageTokenizer
from grpohub.model.loading import load_config
from grpohub.model.multimodal import is_multimodal, read_processor
from grpohub.model.preprocessing import load_tokenizer
from grpohub.model.vision.processor import ImageProcessor
from grpohub.types.images import Image
from grpohub.types.model_source import Source

BYTES_PER_TOKEN = 3.5
PIXELS_PER_TOKEN = 28 * 28
"""The sizes of a token in a model's folder that has no tokenizer."""


class TokenCounter:
    """Counts with the model's tokenizer and processor, or guesses if there is no tokenizer."""

    def __init__(self, source: Source, max_pixels: int | None) -> None:
        self._source = source
        self._max_pixels = max_pixels
        self._tokenizer = _load_tokenizer(source)

    @property
    def guesses(self) -> bool:
        return self._tokenizer is None

    def text(self, text: str) -> int:
        if self.guesses:
            return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def images(self, images: Iterable[Image]) -> int:
        """Raises `RefusedMessages` if the model cannot take one of the pictures."""
        return sum(map(self._image, images))

    def pixel_shape(self, image: Image) -> tuple[int, ...]:
        """The shape of the tower's input for this picture, or () if there is no processor."""
        if self.guesses or not isinstance(processor := self._processor, ImageProcessor):
            return ()
        return tuple(processor.process(processor.tokenize(image).image)["pixel_values"].shape)

    def _image(self, image: Image) -> int:
        if self.guesses:
            pixels = min(image.width * image.height, self._max_pixels or math.inf)
            return math.ceil(pixels / PIXELS_PER_TOKEN)
        return self.text(self._processor.tokenize(image).text)

    @functools.cached_property
    def _processor(self) -> ImageTokenizer:
        source = self._source
        config = load_config(source.base, source.revision)
        if not is_multimodal(config):
            return TEXT_MODEL
        files = read_processor(config, source.base, source.adapter, source.revision)
        return ImageProcessor(config, self._tokenizer, files, self._max_pixels)


def _load_tokenizer(source: Source) -> Any:
    if source.factory is not None:
        return None
    has_tokenizer = source.adapter and (source.adapter / "tokenizer_config.json").exists()
    location = str(source.adapter) if has_tokenizer else source.base
    if Path(location).is_dir() and not any(Path(location).glob("t[oe]k*.json")):
        return None
    # A missing or unreadable tokenizer fails in many ways, and a plan can do without one.
    try:
        tokenizer = load_tokenizer(location)
    except Exception:
        return None
    # Without its vocabulary file, a tokenizer loads but drops all text.
    return tokenizer if tokenizer.encode("hello", add_special_tokens=False) else None
