"""Decoding that asks nothing of a model: no prefix tree, no padding and no edits to its cache."""

from typing import Any

import torch
from transformers import Cache

from grpohub.backends.local.sampling.rows import Row, append_tokens
from grpohub.model.network import Network


class SimpleEngine:
    """Batches only rows of equal length, and keeps nothing between calls."""

    fast_paths: list[str] = []

    def __init__(self, network: Network, max_rows: int) -> None:
        self._network = network
        self._max_rows = max_rows
        self.clear()

    def clear(self) -> None:
        """Drop all rows."""
        self._waiting: list[Row] = []
        self._batch: list[Row] = []
        self._cache: dict[str, Any] = {}

    def add(self, rows: list[Row]) -> None:
        """Queue rows. They start when the running batch has ended."""
        self._waiting += rows

    def step(self) -> list[Row]:
        """Decode one token for each row of the batch, and return those that ended."""
        if all(row.finished for row in self._batch):
            self._start_batch()
        if not self._cache:
            self._batch = [row for row in self._batch if not row.finished]
        ids = [row.ids[-1:] if self._cache else row.ids for row in self._batch]
        inputs = torch.tensor(ids, device=self._network.placement.device)
        output = self._network.call(inputs, use_cache=True, logits_to_keep=1, **self._cache)
        # Models name their cache in several ways, but take it back under the name they gave it.
        self._cache = {
            name: value for name, value in vars(output).items() if isinstance(value, Cache)
        }
        live = [index for index, row in enumerate(self._batch) if not row.finished]
        rows = [self._batch[index] for index in live]
        append_tokens(rows, output.logits[live, -1].float())
        return [row for row in rows if row.finished]

    def _start_batch(self) -> None:
        length = len(self._waiting[0].ids)
        self._batch = [row for row in self._waiting if len(row.ids) == length][: self._max_rows]
        started = set(self._batch)
        self._waiting = [row for row in self._waiting if row not in started]
        self._cache = {}
