"""Running the model for one decode step: plainly, or on the paged kernel under CUDA graphs."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpohub.policy.attention.kv_cache import KVCache
from grpohub.policy.attention.paged import PagedBatch, paged_pass
from grpohub.policy.network import Network
from grpohub.policy.tree import Chain, Ints, first_occurrences
from grpohub.sampling.cuda_graphs import CudaGraphs

PageTable = NDArray[np.int32]
"""[table rows, positions]: the KV cache slot of each token of each running sequence."""


class DecodeStep(NamedTuple):
    """One new token for each running sequence. Each field is [batch]."""

    ids: Ints
    positions: Ints
    slots: Ints
    """Sequences that are identical so far have the same slot."""
    table_rows: Ints


class Decoder(Protocol):
    def load_rows(self, page_table: PageTable, table_rows: Ints, length: int) -> None:
        """Note that these rows hold new sequences, of at most this length."""

    def decode(self, step: DecodeStep) -> tuple[Tensor, int]:
        """The float32 logits [batch, vocabulary], and the number of tokens that were computed."""


class PlainDecoder:
    """Gathers the cached keys and values at each step, and so runs on any device."""

    def __init__(self, network: Network, cache: KVCache) -> None:
        self._network = network
        self._cache = cache

    def load_rows(self, page_table: PageTable, table_rows: Ints, length: int) -> None:
        self._page_table = page_table

    def decode(self, step: DecodeStep) -> tuple[Tensor, int]:
        distinct, places = first_occurrences(step.slots)
        chains = [
            Chain(
                path=self._page_table[step.table_rows[i], : step.positions[i] + 1].astype(np.int64),
                tokens=step.ids[i : i + 1],
            )
            for i in distinct
        ]
        logits = self._network.logits(self._network.chain_states(chains, self._cache))
        if len(distinct) < len(places):
            logits = logits[torch.from_numpy(places)]
        return logits, len(distinct)


class PagedDecoder:
    """Keeps a copy of the page table on the device, so a step sends four numbers for each row."""

    def __init__(self, network: Network, cache: KVCache, cuda_graphs: bool) -> None:
        self._network = network
        self._cache = cache
        self._device = network.placement.device
        self._page_table = torch.zeros(0, 0, dtype=torch.int32, device=self._device)
        self.graphs = CudaGraphs(self._device) if cuda_graphs else None

    def load_rows(self, page_table: PageTable, table_rows: Ints, length: int) -> None:
        if self._page_table.shape != page_table.shape:
            self._page_table = torch.tensor(page_table, device=self._device)
            if self.graphs is not None:
                self.graphs = CudaGraphs(self._device)
            return
        rows = torch.from_numpy(table_rows).to(self._device)
        paths = torch.from_numpy(page_table[table_rows, :length]).to(self._device)
        self._page_table[rows, :length] = paths

    def decode(self, step: DecodeStep) -> tuple[Tensor, int]:
        inputs = np.stack(step)
        if self.graphs is None:
            states = self._hidden_states(torch.from_numpy(inputs).to(self._device))
        else:
            states = self.graphs.run(self._hidden_states, inputs)
        return self._network.logits(states), len(states)

    def _hidden_states(self, inputs: Tensor) -> Tensor:
        kernel = self._network.kernels.decode_attention
        assert kernel is not None
        ids, positions, slots, table_rows = inputs
        self._page_table.view(-1).scatter_(
            0, table_rows * self._page_table.shape[1] + positions, slots.int()
        )
        batch = PagedBatch(self._cache, self._page_table, table_rows, positions)
        return self._network.tree_states(paged_pass(ids, batch, kernel))
