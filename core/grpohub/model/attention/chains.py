"""Building the forward pass over chains of a prefix tree, for prefill and for the trainer."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from grpohub.model.attention.bidirectional import BidirectionalAttention, Block
from grpohub.model.attention.interface import AttentionSpec, TreePass
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.attention.tiled import TiledAttention
from grpohub.model.attention.varlen import VarlenAttention, VarlenKernel, plain_varlen
from grpohub.model.device import upload
from grpohub.model.recurrent.interface import Recurrence
from grpohub.model.tree import Chain, new_nodes

LONGEST_TILED_CHAIN = 2048
"""The masks and copied keys of tiles grow with the square of a chain's new tokens."""


def chain_pass(
    chains: Sequence[Chain],
    device: torch.device,
    recurrence: Recurrence | None,
    kernel: VarlenKernel | None = None,
    cache: KVCache | None = None,
    blocks: Sequence[Block] = (),
) -> TreePass:
    """A pass over the chains' new tokens, in order.

    With a cache, nodes are its slots. Without one, the chains must hold every node in order.
    """
    ids = np.concatenate([chain.tokens for chain in chains])
    positions = np.concatenate(
        [np.arange(len(path) - len(tokens), len(path)) for path, tokens, _ in chains]
    )
    inputs = upload(np.stack([ids, positions, new_nodes(chains)]), device)
    attention = _choose_attention(chains, device, kernel)
    within_blocks = BidirectionalAttention(blocks, device) if blocks else None

    def attend(
        layer: int,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        if cache is not None:
            key, value = cache.write(layer, inputs[2], key, value)
        output = attention(spec, query, key, value, sinks)
        return within_blocks(output, spec, query, key, value, sinks) if within_blocks else output

    return TreePass(ids=inputs[0], positions=inputs[1], attend=attend, recurrence=recurrence)


def _choose_attention(
    chains: Sequence[Chain], device: torch.device, kernel: VarlenKernel | None
) -> Callable[[AttentionSpec, Tensor, Tensor, Tensor, Tensor | None], Tensor]:
    if kernel is not None:
        return VarlenAttention(chains, device, kernel)
    if max(len(chain.tokens) for chain in chains) > LONGEST_TILED_CHAIN:
        return VarlenAttention(chains, device, plain_varlen)
    return TiledAttention(chains, device)
