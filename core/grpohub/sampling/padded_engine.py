"""Continuous batching and prefix caching for models that cannot run on a prefix tree.

A recurrent state cannot be cut back to an earlier token. So only whole saved sequences are reused.
"""

from collections import OrderedDict, defaultdict, deque

import torch
from torch import Tensor

from grpohub.policy.network import Network
from grpohub.policy.tree import PrefixIndex, sequence_key
from grpohub.sampling.cache_budget import CacheBudget, prefill_tokens
from grpohub.sampling.padded_cache import CacheState, PaddedModel
from grpohub.sampling.rows import Row, append_tokens

GENERATION_PROMPT_TOKENS = 8
"""A template that drops earlier thinking also rewrites the last few tokens of the earlier prompt.
A state that is saved this far before the prompt's end still serves the next turn."""
BUDGET_PARTS = 3
"""The budget is split among the running batch, its copy when rows change, and saved states."""
SHARE_RUNNING_BEFORE_ADMISSION = 0.75
"""Admission copies the whole batch, so it waits until the batch has shrunk to this share."""


class SavedStates:
    """The states of whole sequences, up to a number of bytes. The least recently used go first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._states: OrderedDict[bytes, CacheState] = OrderedDict()
        self._index = PrefixIndex()
        self.nbytes = 0

    def longest_prefix_of(self, ids: list[int]) -> CacheState | None:
        key = self._index.longest_prefix_of(sequence_key(ids))
        if key is None:
            return None
        self._states.move_to_end(key)
        return self._states[key]

    def save(self, ids: list[int], state: CacheState) -> None:
        key = sequence_key(ids)
        if key in self._states:
            return
        self._states[key] = state
        self._index.add(key)
        self.nbytes += state.nbytes
        while self.nbytes > self._max_bytes:
            evicted_key, evicted = self._states.popitem(last=False)
            self._index.remove(evicted_key)
            self.nbytes -= evicted.nbytes


class PaddedEngine:
    """Decodes at most `max_rows` rows of any lengths in one batch."""

    fast_paths = ["padded batches", "cached states across turns"]

    def __init__(self, network: Network, max_rows: int, budget: CacheBudget) -> None:
        self._model = PaddedModel(network)
        self._device = network.placement.device
        self._max_rows = max_rows
        self._budget = budget
        self.tokens_computed = 0
        self.clear()

    def clear(self) -> None:
        """Forget what is cached, and free the cache's memory."""
        self._batch_bytes = 0
        self._batch_size = 1
        self.saved = SavedStates(0)
        self._waiting: deque[Row] = deque()
        self._running: list[Row] = []
        self._state: CacheState | None = None

    def sequences_that_fit(self, length: int) -> int:
        return self._budget.measure() // BUDGET_PARTS // self._model.sequence_bytes(length)

    def add(self, rows: list[Row]) -> None:
        """Queue rows. They join the running batch as soon as there is room."""
        if not self._batch_bytes:
            self._batch_bytes = self._budget.measure() // BUDGET_PARTS
            self.saved = SavedStates(self._batch_bytes)
        self._waiting += sorted(rows, key=lambda row: row.prompt_key)
        unfinished = [*self._running, *self._waiting]
        row_bytes = self._model.sequence_bytes(max(row.max_length for row in unfinished))
        self._batch_size = max(1, min(self._max_rows, self._batch_bytes // row_bytes))
        if self._batch_size < min(self._max_rows, len(unfinished)):
            self._budget.note_shortage(self._batch_size, len(unfinished) - self._batch_size)

    def step(self) -> list[Row]:
        """Admit rows or decode one token for each row, and return those that ended."""
        has_room = len(self._running) <= SHARE_RUNNING_BEFORE_ADMISSION * self._batch_size
        if self._waiting and has_room:
            count = min(len(self._waiting), self._batch_size - len(self._running))
            admitted = [self._waiting.popleft() for _ in range(count)]
            earlier = [] if self._state is None else [self._state]
            self._state = CacheState.concat([*earlier, *self._prefill(admitted)])
            del earlier
            self._running += admitted
        else:
            last_ids = [row.ids[-1:] for row in self._running]
            logits, self._state = self._extend(self._state, last_ids)
            append_tokens(self._running, logits)
        finished = [row for row in self._running if row.finished]
        self._running, self._state = self._retire_finished(self._running, self._state)
        return finished

    def _prefill(self, rows: list[Row]) -> list[CacheState]:
        """Compute each distinct prompt once, and sample the rows' first tokens."""
        distinct = {row.prompt_key: row.request for row in rows}
        prompts = {key: request.prompt for key, request in distinct.items()}
        states = {key: self.saved.longest_prefix_of(ids[:-1]) for key, ids in prompts.items()}
        to_save = {
            key: request.prompt[:-GENERATION_PROMPT_TOKENS]
            for key, request in distinct.items()
            if not request.final
        }
        for key, (_, state) in self._compute_up_to(to_save, states).items():
            self.saved.save(to_save[key], state)
            states[key] = state
        results = self._compute_up_to(prompts, states)
        logits = torch.stack([results[row.prompt_key][0] for row in rows])
        append_tokens(rows, logits)
        return [results[row.prompt_key][1] for row in rows]

    def _compute_up_to(
        self, targets: dict[bytes, list[int]], states: dict[bytes, CacheState | None]
    ) -> dict[bytes, tuple[Tensor, CacheState]]:
        """The last logits and the state of each target that is longer than its state so far.

        Those with equally many tokens to feed share a forward pass.
        """
        batches: dict[tuple[int, bool], list[bytes]] = defaultdict(list)
        for key, ids in targets.items():
            state = states[key]
            count = len(ids) - (0 if state is None else state.lengths[0])
            if count > 0:
                batches[count, state is None].append(key)
        results = {}
        for (count, _), keys in batches.items():
            size = max(1, prefill_tokens(self._device) // count)
            for start in range(0, len(keys), size):
                part = keys[start : start + size]
                earlier = [state for key in part if (state := states[key]) is not None]
                batch = CacheState.concat(earlier) if earlier else None
                logits, batch = self._extend(batch, [targets[key][-count:] for key in part])
                for index, key in enumerate(part):
                    results[key] = (logits[index], batch.select([index]))
        return results

    def _extend(self, state: CacheState | None, ids: list[list[int]]) -> tuple[Tensor, CacheState]:
        self.tokens_computed += len(ids) * len(ids[0])
        return self._model.extend(state, ids)

    def _retire_finished(
        self, rows: list[Row], state: CacheState
    ) -> tuple[list[Row], CacheState | None]:
        """The rows that go on, with their state."""
        unfinished = []
        for index, row in enumerate(rows):
            if not row.finished:
                unfinished.append(index)
            elif not row.request.final:
                self.saved.save(row.ids[:-1], state.select([index]))
        if len(unfinished) == len(rows):
            return rows, state
        return [rows[i] for i in unfinished], state.select(unfinished) if unfinished else None
