"""Decoding for a model that cannot run on a prefix tree, such as Mamba.

Such a model keeps its own cache, if it has one. Nothing is known of that cache's layout, so no row
can join or leave it, and no prompt can be padded.
"""

from typing import Any

import numpy as np
import torch
from transformers import Cache

from grpohub.backends.local.sampling.rows import Row
from grpohub.backends.local.sampling.running_rows import RunningRows
from grpohub.errors import UsageError
from grpohub.model.network import Network


class SimpleEngine:
    """Runs one batch of equally long prompts at a time, and caches no prefix."""

    fast_paths: list[str] = []

    def __init__(self, network: Network, max_rows: int) -> None:
        self._network = network
        self._max_rows = max_rows
        self.clear()

    def clear(self) -> None:
        """Drop all rows."""
        self._waiting: list[Row] = []
        self._running = RunningRows(self._max_rows)
        self._ids = np.zeros((0, 0), dtype=np.int64)
        """[batch, tokens]: the next pass's input. With a cache, rows that have ended stay in it."""
        self._live = np.zeros(0, dtype=np.int64)
        """The place of each running row in that batch."""
        self._cache: dict[str, Any] = {}

    def add(self, rows: list[Row]) -> None:
        """Queue rows. They start when the running batch has ended."""
        if any(row.input.images for row in rows):
            raise UsageError(
                "the local sampler cannot show pictures to this model, because the model cannot "
                f"use a prefix tree: {self._network.no_tree}. Use sampling.backend = vllm."
            )
        self._waiting += rows

    def suspend(self) -> list[Row]:
        """Clear the engine, and return its rows with their tokens so far, the oldest first."""
        rows = [*self._running.remove_all(), *self._waiting]
        self.clear()
        return rows

    def resume(self, rows: list[Row]) -> None:
        self._waiting += rows

    def step(self) -> list[Row]:
        """Decode one token for each row of the batch, and return those that ended."""
        if not self._running:
            self._start_batch()
        ids = torch.tensor(self._ids, device=self._network.placement.device)
        output = self._network.call(ids, use_cache=True, logits_to_keep=1, **self._cache)
        # Models name their cache in several ways, but take it back under the name they gave it.
        self._cache = {
            name: value for name, value in vars(output).items() if isinstance(value, Cache)
        }
        table_rows = self._running.table_rows
        logits = output.logits[self._live.tolist(), -1].float()
        tokens, logprobs = self._running.sample(table_rows, logits)
        finished = self._running.append(table_rows, tokens, logprobs)
        if self._cache:
            self._ids = self._ids[:, -1:]
            self._ids[self._live, 0] = tokens
            self._live = self._live[~finished]
        else:
            self._ids = np.column_stack([self._ids, tokens])[~finished]
            self._live = np.arange(len(self._ids))
        return [self._running.remove(table_row) for table_row in table_rows[finished].tolist()]

    def _start_batch(self) -> None:
        length = len(self._waiting[0].input)
        batch = [row for row in self._waiting if len(row.input) == length][: self._max_rows]
        for row in batch:
            self._running.add(row)
        started = set(batch)
        self._waiting = [row for row in self._waiting if row not in started]
        self._ids = np.array([row.input.ids for row in batch], dtype=np.int64)
        self._live = np.arange(len(batch))
        self._cache = {}
