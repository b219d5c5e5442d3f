"""Running the frozen vision tower once for each picture.

The model's own forward pass runs on the picture alone, and is stopped where it calls its language
model. The arguments of that call hold all that the picture means to the language model.
"""

import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from grpohub.errors import UsageError
from grpohub.model.device import Placement
from grpohub.model.tree import Ints
from grpohub.model.vision.processor import ImageProcessor
from grpohub.types.images import Image

RECENT_BYTES = 2**29
"""How much is kept of pictures that no episode has any more, in case they come again."""
DEEPSTACK_FEATURES = "deepstack_visual_embeds"
DEEPSTACK_MASK = "visual_pos_masks"
"""Qwen3-VL adds features of the tower's inner layers to its first hidden states."""

_FROM_TOKENS = ("input_ids", "per_layer_inputs", "cache_position")
_FROM_PICTURES = ("inputs_embeds", "position_ids", "attention_mask")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class EncodedImage:
    """What the language model gets for the tokens of one `ImageSpan`."""

    tokens: int
    placeholders: Ints
    """Which of those tokens get features."""
    features: Tensor
    """[1 + DeepStack layers, placeholders, hidden size], in main memory."""
    positions: Ints | None
    """[3, tokens]: the multimodal rotary positions (M-RoPE), counted from the first token's."""
    position_shift: int
    """What the picture adds to the position of every later token, which is 0 without M-RoPE."""
    bidirectional: frozenset[str]
    """The types of layer in which a placeholder also attends to the later ones of its run."""
    ignores_window: bool
    """Whether the placeholders of a run see each other however small the sliding window is."""
    token_types: tuple[str, ...]
    """The arguments that tell the model's own attention masks which tokens are placeholders."""


class ImageEncoder:
    """The sampler and the trainer share one. Its results last, because the tower never trains."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._encoded: weakref.WeakKeyDictionary[Image, EncodedImage] = weakref.WeakKeyDictionary()
        """A picture stays here for as long as an episode has it, however full `_recent` is."""
        self._recent: OrderedDict[Image, int] = OrderedDict()
        self._recent_bytes = 0
        self._lock = threading.Lock()

    def encode(self, image: Image, model: Any, placement: Placement) -> EncodedImage:
        """`model` is the calling thread's copy of the model."""
        if (encoded := self._encoded.get(image)) is not None:
            return encoded
        with self._lock:
            if (encoded := self._encoded.get(image)) is None:
                encoded = self._run_tower(image, model, placement)
                self._encoded[image] = encoded
                self._keep(image, len(image.data) + encoded.features.nbytes)
            return encoded

    def _keep(self, image: Image, size: int) -> None:
        self._recent[image] = size
        self._recent_bytes += size
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1]

    @torch.no_grad()
    def _run_tower(self, image: Image, model: Any, placement: Placement) -> EncodedImage:
        # The token after the picture shows where the positions go on.
        inputs = self._processor.process(image, text_after="a")
        ids = inputs["input_ids"][0].tolist()
        span = self._processor.span_in(ids)
        places = np.flatnonzero(np.array(ids) == self._processor.placeholder_id)
        with placement.autocast():
            given = _language_model_arguments(model, inputs.to(placement.device))
        _check_understood(given)
        features = [given["inputs_embeds"][0, places], *(given.get(DEEPSTACK_FEATURES) or ())]
        positions = None
        position_shift = 0
        if (all_positions := given.get("position_ids")) is not None and all_positions.ndim == 3:
            rotary = all_positions[-3:, 0].cpu().numpy()
            positions = rotary[:, span] - span.start
            position_shift = int(rotary[0, span.stop]) - span.stop
        masks = given.get("attention_mask")
        first = span.start
        return EncodedImage(
            tokens=span.stop - span.start,
            placeholders=places - span.start,
            features=torch.stack([layer.to(features[0].dtype) for layer in features]).cpu(),
            positions=positions,
            position_shift=position_shift,
            bidirectional=_layers_that_attend(masks, first, first + 1),
            ignores_window="sliding_attention" in _layers_that_attend(masks, span.stop - 1, first),
            token_types=tuple(name for name in _TOKEN_TYPES if name in inputs),
        )


class _Reached(Exception):
    """The forward pass has come to the language model."""


def _language_model_arguments(model: Any, inputs: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {}

    def record(module: Any, positional: Any, named: dict[str, Any]) -> None:
        arguments.update(named)
        raise _Reached

    dtype = model.get_input_embeddings().weight.dtype
    with (
        model.get_decoder().register_forward_pre_hook(record, with_kwargs=True),
        suppress(_Reached),
    ):
        model.base_model(**inputs.to(dtype), use_cache=False)
    return arguments


def _check_understood(given: dict[str, Any]) -> None:
    """A later release of transformers may pass on a picture in a way that would be lost here."""
    known = (*_FROM_TOKENS, *_FROM_PICTURES, *_TOKEN_TYPES, DEEPSTACK_FEATURES, DEEPSTACK_MASK)
    carriers = (name for name, value in given.items() if isinstance(value, Tensor | list | tuple))
    if unknown := [name for name in carriers if name not in known]:
        raise UsageError(
            f"transformers {transformers.__version__} gives this model's language model a picture "
            f"as {unknown[0]}, which grpohub does not know. Install an earlier release."
        )


def _layers_that_attend(masks: Any, query: int, key: int) -> frozenset[str]:
    """The types of layer that have a mask of their own, in which that query sees that key."""
    if not isinstance(masks, dict):
        return frozenset()
    entries = {name: mask[0, 0, query, key] for name, mask in masks.items() if mask is not None}
    # A mask of floats is added to the scores.
    return frozenset(
        name
        for name, entry in entries.items()
        if (entry if entry.dtype == torch.bool else entry == 0)
    )
