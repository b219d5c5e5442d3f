"""Attention in both directions within a picture, as Gemma has it.

Every kernel here is causal. So the picture's queries attend a second time, with the right mask,
and that result takes the place of the first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.scores import heads_first, masked_attention
from grpohub.model.device import upload
from grpohub.model.tree import Ints


class Block(NamedTuple):
    """Consecutive tokens that all attend to each other, in layers of these types."""

    places: Ints
    """Where its tokens are in the pass."""
    path: Ints
    """The nodes from the root through its last token."""
    layer_types: frozenset[str]
    ignores_window: bool
    """Whether a sliding window hides only what is before the block."""


class BidirectionalAttention:
    """Corrects the causal attention of one forward pass that has these blocks."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._layer_types = blocks[0].layer_types
        self._places = upload(np.concatenate([block.places for block in blocks]), device)
        self._blocks = blocks
        self._sizes = [len(block.places) for block in blocks]
        self._paths = [upload(block.path, device) for block in blocks]

    def __call__(
        self,
        causal_output: Tensor,
        spec: AttentionSpec,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """`query` has the pass's tokens, and `keys` and `values` have every node."""
        layer_type = "full_attention" if spec.window is None else "sliding_attention"
        if layer_type not in self._layer_types:
            return causal_output
        outputs = []
        queries = query.index_select(0, self._places).split(self._sizes)
        for block, block_query, path in zip(self._blocks, queries, self._paths, strict=True):
            if spec.window is not None:
                path = path[-(len(block_query) + spec.window - 1) :]
            arguments = (spec, block.ignores_window, block_query, path, keys, values, sinks)
            if torch.is_grad_enabled():
                # Each block would otherwise keep a copy of all the keys on its path.
                output = checkpoint(
                    _attend, *arguments, use_reentrant=False, preserve_rng_state=False
                )
            else:
                output = _attend(*arguments)
            outputs.append(output)
        return causal_output.index_copy(0, self._places, torch.cat(outputs).to(causal_output.dtype))


def _attend(
    spec: AttentionSpec,
    ignores_window: bool,
    query: Tensor,
    path: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    depths = torch.arange(len(path), device=path.device)
    # A window limits only how far back a token sees.
    hidden = depths[-len(query) :, None] - depths >= (spec.window or len(path))
    if ignores_window:
        hidden[:, -len(query) :] = False
    mask = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
    q, k, v = heads_first(spec, query, keys.index_select(0, path), values.index_select(0, path))
    output = masked_attention(spec, q, k, v, mask, None if sinks is None else sinks[:, None, None])
    return output[0].transpose(0, 1)
