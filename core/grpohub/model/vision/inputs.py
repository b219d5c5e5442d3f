"""Putting encoded pictures into one forward pass of the language model.

The model itself is given only token ids. So it never counts placeholder tokens, and one that was
sampled is a token like any other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpohub.model.attention.bidirectional import Block
from grpohub.model.device import upload
from grpohub.model.tree import Chain, Ints
from grpohub.model.vision.encoder import DEEPSTACK_FEATURES, DEEPSTACK_MASK, EncodedImage
from grpohub.types.model_input import ImageSpan

Encode = Callable[[ImageSpan], EncodedImage]


class ImageInputs:
    """The pictures among the chains' new tokens, which lie end to end in the pass."""

    def __init__(self, chains: Sequence[Chain], encode: Encode, device: torch.device) -> None:
        self._device = device
        self._places: list[Ints] = []
        """The places in the pass that get features."""
        self._features: list[Tensor] = []
        self._token_types: tuple[str, ...] = ()
        self._has_mrope = False
        self.blocks: list[Block] = []
        positions = []
        self._tokens = 0
        for chain in chains:
            positions.append(self._add(chain, encode))
            self._tokens += len(chain.tokens)
        self.positions = upload(np.hstack(positions), device) if self._has_mrope else None
        """[3, tokens], for a model with multimodal rotary positions."""

    def plain_arguments(self, shape: torch.Size) -> dict[str, Tensor]:
        """What the model needs besides the ids to run the chains as the rows of a plain batch."""
        arguments = {}
        if self.positions is not None:
            arguments["position_ids"] = self.positions.view(3, *shape)
        if self.blocks:
            arguments |= dict.fromkeys(self._token_types, self._is_placeholder().view(shape).long())
        return arguments

    @contextmanager
    def given_to(self, language_model: Any) -> Iterator[None]:
        """While this lasts, the language model gets the features at the placeholders."""
        with language_model.register_forward_pre_hook(self._with_features, with_kwargs=True):
            yield

    def _add(self, chain: Chain, encode: Encode) -> Ints:
        """Add the chain's pictures, and return the rotary positions of its new tokens."""
        length = len(chain.path)
        first = length - len(chain.tokens)
        positions = np.tile(np.arange(first, length), (3, 1))
        shift = 0
        for span in chain.images:
            if span.start >= length:
                break
            encoded = encode(span)
            if span.end > first:
                self._add_features(span.start + encoded.placeholders, encoded, chain)
            if encoded.positions is not None:
                self._has_mrope = True
                inside = np.arange(max(span.start, first), min(span.end, length))
                own = encoded.positions[:, inside - span.start]
                positions[:, inside - first] = span.start + shift + own
                positions[:, max(0, span.end - first) :] += encoded.position_shift
                shift += encoded.position_shift
        return positions

    def _add_features(self, depths: Ints, encoded: EncodedImage, chain: Chain) -> None:
        """`depths` says where on the chain's path the picture's placeholders are."""
        first = len(chain.path) - len(chain.tokens)
        start, end = np.searchsorted(depths, [first, len(chain.path)])
        to_place = self._tokens - first
        self._places.append(depths[start:end] + to_place)
        self._features.append(encoded.features[:, start:end])
        if encoded.bidirectional:
            assert end - start == len(depths), "a bidirectional picture must be whole in one pass"
            self._token_types = encoded.token_types
            for run in np.split(depths, np.flatnonzero(np.diff(depths) > 1) + 1):
                path = chain.path[: run[-1] + 1]
                block = Block(run + to_place, path, encoded.bidirectional, encoded.ignores_window)
                self.blocks.append(block)

    def _with_features(self, module: Any, positional: Any, named: dict[str, Any]) -> Any:
        if not self._features:
            return None
        embeddings = named["inputs_embeds"]
        features = torch.cat(self._features, dim=1).to(self._device, embeddings.dtype)
        places = upload(np.concatenate(self._places), self._device)
        filled = embeddings.flatten(0, 1).index_copy(0, places, features[0])
        named = named | {"inputs_embeds": filled.view_as(embeddings)}
        if len(features) > 1:
            named[DEEPSTACK_FEATURES] = list(features[1:])
            named[DEEPSTACK_MASK] = self._is_placeholder().view(embeddings.shape[:2])
        return positional, named

    def _is_placeholder(self) -> Tensor:
        mask = np.zeros(self._tokens, dtype=np.bool_)
        mask[np.concatenate(self._places)] = True
        return upload(mask, self._device)
