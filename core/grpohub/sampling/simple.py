"""Decoding that asks nothing of a model: no prefix tree, no padding and no edits to its cache."""

from collections import defaultdict
from threading import Event
from typing import Any

import torch
from transformers import Cache

from grpohub.policy.network import Network
from grpohub.sampling.rows import Row, append_tokens


class SimpleEngine:
    """Batches only rows of equal length, and keeps nothing between calls."""

    fast_paths: list[str] = []

    def __init__(self, network: Network, max_rows: int) -> None:
        self._network = network
        self._max_rows = max_rows

    def clear(self) -> None:
        """There is no cache to free."""

    def run(self, rows: list[Row], stop: Event) -> None:
        """Decode until every row has finished."""
        by_length = defaultdict(list)
        for row in rows:
            by_length[len(row.ids)].append(row)
        for alike in by_length.values():
            for start in range(0, len(alike), self._max_rows):
                self._decode(alike[start : start + self._max_rows], stop)

    def _decode(self, rows: list[Row], stop: Event) -> None:
        device = self._network.placement.device
        cache: dict[str, Any] = {}
        while not (all(row.finished for row in rows) or stop.is_set()):
            if not cache:
                rows = [row for row in rows if not row.finished]
            ids = torch.tensor([row.ids[-1:] if cache else row.ids for row in rows], device=device)
            output = self._network.call(ids, use_cache=True, logits_to_keep=1, **cache)
            # Models name their cache in several ways, but take it back under the name they gave it.
            cache = {name: held for name, held in vars(output).items() if isinstance(held, Cache)}
            live = [index for index, row in enumerate(rows) if not row.finished]
            append_tokens([rows[index] for index in live], output.logits[live, -1].float())
