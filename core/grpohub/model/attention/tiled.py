"""Attention along a prefix tree in small masked tiles, which suits short paths and any device.

One mask over the whole tree would grow with its square. Here neighbouring tokens form a block
that attends only to the nodes on its own paths, and blocks of like size share one padded call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.scores import masked_attention
from grpohub.model.device import upload
from grpohub.model.tree import Chain

BLOCK_QUERIES = 192
BLOCK_PATHS = 8
SHORT_PATH = 96
PADDING_ON_CPU = 1.3
PADDING_ON_GPU = 4.0
"""How much a tile may grow by padding. On a GPU, another call costs more than padding does."""


class _Piece(NamedTuple):
    path: NDArray[np.int64]
    queries: int


class _Block(NamedTuple):
    nodes: NDArray[np.int64]  # [keys]
    distance: NDArray[np.int32]  # [queries, keys]: steps back along the query's path, or negative


@dataclass(frozen=True)
class Tile:
    """Blocks padded to one shape, for one call of attention."""

    queries: Tensor  # [blocks x height]: places in the pass
    nodes: Tensor  # [blocks x width]
    real: Tensor  # the queries that are no padding
    distance: Tensor  # [blocks, height, width]
    _masks: dict[tuple[int | None, int, torch.dtype], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """Additive, [blocks, 1, queries x repeats, keys]. All layers of one kind share it."""
        if (window, repeats, dtype) not in self._masks:
            hidden = self.distance < 0
            if window is not None:
                hidden |= self.distance >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats, dtype] = mask.repeat_interleave(repeats, 1)[:, None]
        return self._masks[window, repeats, dtype]


class TiledAttention:
    """The attention of one forward pass over these chains."""

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self._tiles: list[Tile] = []
        padding = PADDING_ON_CPU if device.type == "cpu" else PADDING_ON_GPU
        start = 0
        for blocks in _tiles([_block(pieces) for pieces in _neighbours(chains)], padding):
            self._tiles.append(_tile(blocks, start, device))
            start += sum(len(block.distance) for block in blocks)

    def __call__(
        self,
        spec: AttentionSpec,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`query` has the chains' new tokens in order, and `keys` and `values` have every node."""
        outputs = [_attend(tile, spec, query, keys, values, sinks) for tile in self._tiles]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(
    tile: Tile,
    spec: AttentionSpec,
    query: Tensor,  # [tokens, heads, head size]
    keys: Tensor,  # [nodes, KV heads, head size]
    values: Tensor,
    sinks: Tensor | None,  # [heads]
) -> Tensor:  # [the tile's tokens, heads, head size]
    blocks, height, width = tile.distance.shape
    repeats = spec.heads // spec.kv_heads
    # Heads that share a KV head become extra queries, so keys are never repeated.
    q = query.index_select(0, tile.queries).view(blocks, height, spec.kv_heads, repeats, -1)
    q = q.transpose(1, 2).flatten(2, 3)  # [blocks, KV heads, height x repeats, head size]
    k, v = (
        x.index_select(0, tile.nodes).view(blocks, width, spec.kv_heads, -1).transpose(1, 2)
        for x in (keys, values)
    )
    if sinks is not None:
        sinks = sinks.view(spec.kv_heads, repeats).repeat(1, height)[..., None]
    output = masked_attention(spec, q, k, v, tile.mask(spec.window, repeats, q.dtype), sinks)
    output = output.unflatten(2, (height, repeats)).transpose(1, 2)
    return output.reshape(blocks * height, spec.heads, -1).index_select(0, tile.real)


def _tile(blocks: list[_Block], start: int, device: torch.device) -> Tile:
    counts = np.array([len(block.distance) for block in blocks])
    height = int(counts.max())
    width = max(len(block.nodes) for block in blocks)
    # Padding repeats real queries and keys, so it never reads an unwritten cache entry.
    rows = np.minimum(np.arange(height), counts[:, None] - 1)
    nodes = np.empty((len(blocks), width), dtype=np.int64)
    distance = np.full((len(blocks), height, width), -1, dtype=np.int32)
    for i, block in enumerate(blocks):
        nodes[i] = block.nodes[0]
        nodes[i, : len(block.nodes)] = block.nodes
        distance[i, :, : len(block.nodes)] = block.distance[rows[i]]
    queries = (start + counts.cumsum() - counts)[:, None] + rows
    real = np.flatnonzero(np.arange(height) < counts[:, None])
    parts = [upload(x, device) for x in (queries, nodes, real, distance)]
    return Tile(parts[0].flatten(), parts[1].flatten(), parts[2], parts[3])


def _neighbours(chains: Sequence[Chain]) -> Iterator[list[_Piece]]:
    """Runs of consecutive tokens whose paths are short or mostly shared."""
    run: list[_Piece] = []
    for chain in chains:
        whole = chain.path
        for first in range(len(whole) - len(chain.tokens), len(whole), BLOCK_QUERIES):
            path = whole[: first + BLOCK_QUERIES]
            piece = _Piece(path, len(path) - first)
            if run and not _can_join(run, piece):
                yield run
                run = []
            run.append(piece)
    yield run


def _can_join(run: list[_Piece], piece: _Piece) -> bool:
    # Each query is multiplied with the others' keys too, which only a long shared path is worth.
    max_queries = min(BLOCK_QUERIES, max(SHORT_PATH, len(piece.path) // 2))
    if len(run) == BLOCK_PATHS or sum(p.queries for p in run) + piece.queries > max_queries:
        return False
    # Two paths that meet at one node are the same all the way up to it.
    middle = len(piece.path) // 2
    last = run[-1].path
    return len(piece.path) <= SHORT_PATH or (
        middle < len(last) and last[middle] == piece.path[middle]
    )


def _block(pieces: list[_Piece]) -> _Block:
    if len(pieces) == 1:
        path, queries = pieces[0]
        depths = np.arange(len(path), dtype=np.int32)
        return _Block(path, depths[-queries:, None] - depths)
    nodes = np.unique(np.concatenate([piece.path for piece in pieces]))
    rows = []
    for path, queries in pieces:
        depth = np.full(len(nodes), len(path), dtype=np.int32)  # off the path: after every query
        depth[np.searchsorted(nodes, path)] = np.arange(len(path))
        rows.append(np.arange(len(path) - queries, len(path), dtype=np.int32)[:, None] - depth)
    return _Block(nodes, np.concatenate(rows))


def _tiles(blocks: list[_Block], padding: float) -> Iterator[list[_Block]]:
    tile: list[_Block] = []
    height = 0
    width = 0
    area = 0
    for block in blocks:
        # A few queries cost as much as one, and a few keys less than another call.
        queries = max(len(block.distance), BLOCK_PATHS)
        keys = max(len(block.nodes), SHORT_PATH)
        height = max(height, queries)
        width = max(width, keys)
        area = area + queries * keys
        if (len(tile) + 1) * height * width > padding * area:
            yield tile
            tile = []
            height = queries
            width = keys
            area = queries * keys
        tile.append(block)
    yield tile
