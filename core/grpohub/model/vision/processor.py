"""A model's own processor, for pictures only."""

import copy
import functools
import importlib
import inspect
import json
import math
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from grpohub.chat.images import ImageTokens
from grpohub.chat.protocol import RefusedMessages
from grpohub.errors import blame
from grpohub.model.multimodal import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG
from grpohub.types.images import Image

MODEL_TYPES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "gemma4", "gemma4_unified", "mistral3", "idefics3", "smolvlm"),
    *("llava", "llava_next", "internvl", "lfm2_vl"),
)
"""The models that are tested against transformers on conversations with several pictures.

One picture alone cannot show that it means the same wherever it stands. In some other models its
positions, its tiles or its attention depend on what else the conversation has.
"""
_MAX_KNOWN_SIZES = 4096
_PILLOW_PACKAGES = {"PixtralProcessor": "pixtral", "Gemma4Processor": "gemma4"}


class ImageProcessor:
    """An `ImageTokenizer`. It loads the processor's files when it gets its first picture."""

    def __init__(
        self, config: Any, tokenizer: Any, files: Mapping[str, bytes], max_pixels: int | None
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._files = files
        self._max_pixels = max_pixels
        self._tokens_by_size: dict[tuple[int, int], tuple[str, list[int]]] = {}
        # The rollouts, the sampler and the trainer call this from threads of their own.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageProcessor, (self._config, self._tokenizer, dict(self._files), self._max_pixels)

    @property
    def marker(self) -> str:
        return self._processor.image_token

    @property
    def placeholder_id(self) -> int:
        return self._config.image_token_id

    @functools.cached_property
    def overrides(self) -> dict[str, Any]:
        """The options of the image processor that differ from those in its files.

        SmolVLM's scales every picture up to fill its tiles, which would undo `vision.max_pixels`.
        Qwen's has a limit on pixels of its own, through which an export keeps that setting.
        """
        saved = self._image_processor_config()
        tile = (saved.get("max_image_size") or {}).get("longest_edge")
        size = saved.get("size") or {}
        edge = size.get("longest_edge")
        if self._max_pixels and edge and "merge_size" in saved:
            # Despite their names, both of Qwen's sizes are counts of pixels.
            pixels = max(size["shortest_edge"], min(edge, self._max_pixels))
            return {"size": size | {"longest_edge": pixels}}
        if not (self._max_pixels and tile and edge):
            return {}
        tiles = max(1, math.isqrt(self._max_pixels) // tile)
        return {"size": {"longest_edge": min(edge, tiles * tile)}}

    def tokenize(self, image: Image) -> ImageTokens:
        return self._tokenize(image.within(self._max_pixels))

    def _tokenize(self, image: Image) -> ImageTokens:
        size = (image.width, image.height)
        # The tokens depend on the size alone. The encoder checks that for each picture.
        if (known := self._tokens_by_size.get(size)) is None:
            ids = self.process(image)["input_ids"][0].tolist()
            text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            known = text, ids[self.span_in(ids)]
            if len(self._tokens_by_size) < _MAX_KNOWN_SIZES:
                self._tokens_by_size[size] = known
        if len(known[1]) == 1 and self._config.model_type == "mistral3":
            # transformers' Mistral 3 fails on a picture of one token, which has 28 x 28 pixels.
            larger = Image.of(image.decode().resize((2 * image.width, 2 * image.height)))
            return self._tokenize(larger)
        return ImageTokens(image, *known)

    def process(self, image: Image, text_after: str = "") -> Any:
        """The arguments of the model's forward pass for this picture alone."""
        with self._lock:
            processor = self._processor
            with blame(
                f"the model's processor refuses a picture of {image.width} x {image.height} pixels",
                RefusedMessages,
            ):
                return processor(
                    images=[[np.array(image.decode()).transpose(2, 0, 1)]],
                    text=[processor.image_token + text_after],
                    add_special_tokens=False,
                    # It would take a picture that is 1 or 3 pixels high for one of another layout.
                    input_data_format="channels_first",
                    return_tensors="pt",
                )

    def span_in(self, ids: list[int]) -> slice:
        """Where one picture's tokens are in the processor's output."""
        if self.placeholder_id not in ids:
            raise RefusedMessages("the model's processor gives no token for a picture.")
        return slice(
            ids.index(self.placeholder_id), len(ids) - ids[::-1].index(self.placeholder_id)
        )

    @functools.cached_property
    def _processor(self) -> Any:
        """`AutoProcessor` would also load the part for video, which needs torchvision."""
        if (model_type := self._config.model_type) not in MODEL_TYPES:
            raise RefusedMessages(
                f"a message has a picture, but a model of the type {model_type} can be given only "
                f"text. These types can be given pictures: {', '.join(MODEL_TYPES)}."
            )
        with blame("the model's image processor could not be loaded", RefusedMessages):
            saved = self._json(PROCESSOR_CONFIG)
            name = saved.get("processor_class") or PROCESSOR_MAPPING_NAMES[model_type]
            kind = processor_class(name)
            accepted = inspect.signature(kind.__init__).parameters
            arguments = {key: value for key, value in saved.items() if key in accepted}
            arguments |= dict.fromkeys(kind.get_attributes())
            arguments["image_processor"] = self._load_image_processor()
            # Some processors add tokens to their tokenizer.
            arguments["tokenizer"] = copy.deepcopy(self._tokenizer)
            allows_missing_parts = {"check_argument_for_proper_class": lambda *_: None}
            return type(kind.__name__, (kind,), allows_missing_parts)(**arguments)

    def _load_image_processor(self) -> Any:
        if not (saved := self._image_processor_config()):
            raise ValueError(f"the model's folder has no {IMAGE_PROCESSOR_CONFIG}")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, IMAGE_PROCESSOR_CONFIG).write_text(json.dumps(saved | self.overrides))
            return AutoImageProcessor.from_pretrained(
                folder, config=self._config, trust_remote_code=False
            )

    def _image_processor_config(self) -> dict[str, Any]:
        nested = self._json(PROCESSOR_CONFIG).get("image_processor")
        return nested or self._json(IMAGE_PROCESSOR_CONFIG)

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(self._files.get(name, b"{}"))


def processor_class(name: str) -> Any:
    """transformers' class of this name, also where torchvision is not installed."""
    if name not in _PILLOW_PACKAGES or is_torchvision_available():
        return getattr(transformers, name)
    # Its module imports names from the torchvision code, which the Pillow code has too.
    family = _PILLOW_PACKAGES[name]
    package = f"transformers.models.{family}"
    torchvision_code = f"{package}.image_processing_{family}"
    sys.modules[torchvision_code] = importlib.import_module(
        f"{package}.image_processing_pil_{family}"
    )
    try:
        return getattr(importlib.import_module(f"{package}.processing_{family}"), name)
    finally:
        del sys.modules[torchvision_code]
