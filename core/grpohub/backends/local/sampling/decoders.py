"""Running the model for one decode step: plainly, or on the paged kernels under CUDA graphs."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpohub.backends.local.sampling.cuda_graphs import CudaGraphs
from grpohub.model.attention.interface import TreePass
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.attention.paged import NO_SLOT, PagedBatch, row_addresses
from grpohub.model.device import upload
from grpohub.model.network import Network
from grpohub.model.recurrent.chains import CachedStates
from grpohub.model.recurrent.interface import State
from grpohub.model.tree import Chain, Ints, first_occurrences

SMALLEST_BATCH = 8
BATCH_STEP = 64
NARROWEST_PAGE_TABLE = 4
"""The decode kernel takes each row of the table to start at a multiple of 16 bytes."""


@dataclass
class PageTable:
    """Where each running sequence is cached."""

    slots: NDArray[np.int32]
    """[table rows, positions]: the KV cache slot of each token."""
    states: dict[int, State]
    """For a hybrid model, each table row's recurrent state."""


class DecodeStep(NamedTuple):
    """One new token for each running sequence. Each field is [batch]."""

    ids: Ints
    positions: Ints
    slots: Ints
    """Sequences that are identical so far have the same slot."""
    table_rows: Ints
    position_shifts: Ints | int = 0
    """What each sequence's pictures add to the positions that rotary embeddings get."""

    @property
    def rotary_positions(self) -> Ints:
        return self.positions + self.position_shifts


class Decoder(Protocol):
    def load_rows(self, table: PageTable, table_rows: Ints, length: int) -> None:
        """Note that these rows hold new sequences, of at most this length."""

    def decode(self, step: DecodeStep) -> tuple[Tensor, int]:
        """The float32 logits [batch, vocabulary], and the number of tokens that were computed."""


class PlainDecoder:
    """Gathers the cached keys, values and states at each step, and so runs on any device."""

    def __init__(self, network: Network, cache: KVCache) -> None:
        self._network = network
        self._cache = cache

    def load_rows(self, table: PageTable, table_rows: Ints, length: int) -> None:
        self._table = table

    def decode(self, step: DecodeStep) -> tuple[Tensor, int]:
        distinct, places = first_occurrences(step.slots)
        chains = []
        for i in distinct:
            path = self._table.slots[step.table_rows[i], : step.positions[i] + 1]
            chains.append(Chain(path.astype(np.int64), step.ids[i : i + 1]))
        cached_states = None
        if self._table.states:
            states = [self._table.states[row] for row in step.table_rows.tolist()]
            final = list(zip(step.slots.tolist(), states, strict=True))
            cached_states = CachedStates([states[i] for i in distinct], final)
        positions = step.rotary_positions[distinct]
        logits = self._network.logits(
            self._network.chain_states(chains, self._cache, cached_states, positions)
        )
        if len(distinct) < len(places):
            logits = logits[upload(places, logits.device)]
        return logits, len(distinct)


class PagedDecoder:
    """Keeps a copy of the page table on the device, so a step sends six numbers for each row.

    Each batch is padded to one of a few sizes, which are all compiled and captured at load.
    """

    def __init__(self, network: Network, cache: KVCache, graphs: CudaGraphs | None = None) -> None:
        self._network = network
        self._cache = cache
        self._device = network.placement.device
        self._slots = torch.zeros(0, 0, dtype=torch.int32, device=self._device)
        self.graphs = graphs

    def load_rows(self, table: PageTable, table_rows: Ints, length: int) -> None:
        if self._slots.shape != table.slots.shape:
            self._slots = upload(table.slots.copy(), self._device)
            self._state_addresses = np.zeros(len(table.slots), dtype=np.int64)
            table_rows = np.array(list(table.states), dtype=np.int64)
        else:
            paths = upload(table.slots[table_rows, :length], self._device)
            self._slots[upload(table_rows, self._device), :length] = paths
        if table.states:
            addresses = [table.states[row].data_ptr() for row in table_rows.tolist()]
            self._state_addresses[table_rows] = addresses

    def decode(self, step: DecodeStep, size: int = 0) -> tuple[Tensor, int]:
        """With a `size`, the batch is padded to that, and not to the smallest that holds it."""
        rows = len(step.ids)
        paths = row_addresses(self._slots, step.table_rows)
        # A row of padding reads the first token of a real row, and stores nothing.
        padding = np.array([[0], [0], [NO_SLOT], [paths[0]], [0], [0]])
        inputs = padding.repeat(size or padded_size(rows), axis=1)
        state_addresses = self._state_addresses[step.table_rows]
        rotary = step.rotary_positions
        inputs[:, :rows] = (step.ids, step.positions, step.slots, paths, state_addresses, rotary)
        if self.graphs is None:
            hidden = self._hidden_states(upload(inputs, self._device))
        else:
            hidden = self.graphs.run(self._hidden_states, inputs)
        return self._network.logits(hidden[:rows]), rows

    def _hidden_states(self, inputs: Tensor) -> Tensor:
        """The host reads no tensor's value here, so that a CUDA graph can hold the pass."""
        kernels = self._network.kernels
        assert kernels.decode_attention is not None
        ids, positions, slots, paths, state_addresses, rotary_positions = inputs
        batch = PagedBatch(self._cache, positions, slots, paths)
        recurrence = None
        if kernels.decode_recurrence is not None:
            recurrence = kernels.decode_recurrence(state_addresses)
        attend = functools.partial(kernels.decode_attention, batch)
        return self._network.tree_states(TreePass(ids, rotary_positions, attend, recurrence))


def padded_size(rows: int) -> int:
    """The next power of two for a small batch, and the next multiple of BATCH_STEP otherwise."""
    if rows > BATCH_STEP:
        return math.ceil(rows / BATCH_STEP) * BATCH_STEP
    return max(SMALLEST_BATCH, 1 << (rows - 1).bit_length())
