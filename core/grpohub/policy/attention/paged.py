"""A decode step whose attention reads the KV cache in place, through a page table."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from grpohub.policy.attention.interface import AttentionSpec, TreePass
from grpohub.policy.attention.kv_cache import KVCache


class PagedBatch(NamedTuple):
    """Where the sequences of one decode step are cached. Every tensor is on the device."""

    cache: KVCache
    page_table: Tensor  # int32 [table rows, positions]: the slot of each token
    table_rows: Tensor  # [batch]
    positions: Tensor  # [batch]: the position of each sequence's new token


DecodeKernel = Callable[[PagedBatch, int, AttentionSpec, Tensor, Tensor, Tensor], Tensor]
"""Writes the new keys and values of one layer to the cache, and returns its attention output."""


def paged_pass(ids: Tensor, batch: PagedBatch, kernel: DecodeKernel) -> TreePass:
    """A pass over one new token for each sequence. The host reads no tensor's value."""

    def attend(
        layer: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        return kernel(batch, layer, spec, query, key, value)

    return TreePass(ids=ids, positions=batch.positions, attend=attend)
