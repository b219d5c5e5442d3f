"""A decode step whose attention reads the KV cache in place, through a page table."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.tree import Ints

NO_SLOT = -1
"""The slot of a row that only pads the batch, of which nothing is stored."""


class PagedBatch(NamedTuple):
    """Where the sequences of one decode step are cached. Each tensor is [batch], on the device."""

    cache: KVCache
    positions: Tensor
    """The position of each sequence's new token."""
    slots: Tensor
    paths: Tensor
    """The address of each sequence's row of the page table: the int32 slot of each of its tokens.

    With addresses, a CUDA graph stays valid when the table grows.
    """


DecodeKernel = Callable[
    [PagedBatch, int, AttentionSpec, Tensor, Tensor, Tensor, Tensor | None], Tensor
]
"""Adds one layer's new keys and values to the cache and the page table, and returns its output."""


def row_addresses(page_table: Tensor, rows: Ints) -> Ints:
    return page_table.data_ptr() + rows * page_table.stride(0) * page_table.element_size()
