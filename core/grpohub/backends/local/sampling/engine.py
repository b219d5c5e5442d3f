"""Continuous batching over a paged KV cache with prefix caching.

Every distinct prefix is computed and stored once. So a group shares its prompt, rows that are
still identical share their slots, and a later turn finds its history in the cache.
"""

import itertools
from collections import deque

import numpy as np
from torch import Tensor

from grpohub.backends.local.sampling.cache_budget import CacheBudget
from grpohub.backends.local.sampling.decoder_probe import choose_decoder
from grpohub.backends.local.sampling.decoders import NARROWEST_PAGE_TABLE, DecodeStep, PageTable
from grpohub.backends.local.sampling.prefill import Prefill
from grpohub.backends.local.sampling.rows import Row
from grpohub.backends.local.sampling.running_rows import MIN_HEADROOM, RunningRows, headroom
from grpohub.backends.local.sampling.sequence_cache import SequenceCache
from grpohub.model.kernel_catalog import CHAIN_KERNELS
from grpohub.model.network import Network
from grpohub.model.tree import Ints, first_occurrences

OVERSIZED = 4
"""A KV cache is oversized if it is this many times what its rows need."""


class Engine:
    """Decodes at most `max_rows` rows at once.

    A row is admitted if the cache has room for its prompt and its next few tokens. When the cache
    is full, the newest row is preempted: it waits, and later goes on from the tokens that it has.
    The last token of a running row has a slot in the page table, but has not been computed yet.
    """

    def __init__(self, network: Network, max_rows: int, budget: CacheBudget) -> None:
        self._network = network
        self._device = network.placement.device
        self._max_rows = max_rows
        self._budget = budget
        self.cache = SequenceCache(network)
        self.decoder, decoder_names = choose_decoder(network, self.cache.kv, max_rows)
        self.fast_paths = ["prefix caching", *network.kernels.names(*CHAIN_KERNELS), *decoder_names]
        self.tokens_computed = 0
        self._table = PageTable(np.zeros((max_rows, 0), dtype=np.int32), states={})
        self._last_ids = np.zeros(max_rows, dtype=np.int64)
        self._last_slots = np.zeros(max_rows, dtype=np.int64)
        self._last_positions = np.zeros(max_rows, dtype=np.int64)
        self._position_shifts = np.zeros(max_rows, dtype=np.int64)
        self.clear()

    def clear(self) -> None:
        """Forget what is cached, and free the cache's memory."""
        self.cache.clear()
        self.cache.capacity = 0
        self._table.states.clear()
        self._waiting: deque[Row] = deque()
        self._running = RunningRows(self._max_rows)
        self._finished: list[Row] = []
        self._may_admit = False
        """Whether a row has arrived or finished since the last admission."""
        self._disposable_prompt: bytes | None = None

    def sequences_that_fit(self, length: int) -> int:
        """How many sequences of this length the cache could hold now, if they shared nothing."""
        return self._measure_slots() // (length + self.cache.slots_per_state)

    def add(self, rows: list[Row]) -> None:
        """Queue rows. They join the running batch as soon as there is room."""
        self._make_room(max(row.max_length for row in rows))
        ordered = self._admission_order(rows)
        # A row with a saved state must start before the rows that wait can evict it.
        goes_first = [self.cache.keep_state_for(row.input.key) for row in ordered]
        self._waiting.extendleft(reversed(list(itertools.compress(ordered, goes_first))))
        self._waiting += (row for row, first in zip(ordered, goes_first, strict=True) if not first)
        self._may_admit = True

    def suspend(self) -> list[Row]:
        """Clear the engine, and return its rows with their tokens so far, the oldest first."""
        rows = [*self._running.remove_all(), *self._waiting]
        self.clear()
        return rows

    def resume(self, rows: list[Row]) -> None:
        """Queue suspended rows in their order, so that no later batch overtakes an earlier one."""
        self._make_room(max(row.max_length for row in rows))
        self._waiting += rows
        self._may_admit = True

    def step(self) -> list[Row]:
        """Admit the rows that fit, decode one token for each row, and return those that ended."""
        if self._waiting and self._may_admit:
            self._may_admit = False
            self._shrink_an_oversized_cache()
            self._admit()
        if self._running:
            self._preempt_until_a_step_fits()
            self._decode()
        finished = self._finished
        self._finished = []
        return finished

    def _measure_slots(self) -> int:
        return self._budget.measure() // self._network.cache_bytes_per_token

    def _make_room(self, longest: int) -> None:
        """Let the cache and the page table hold one row of this length, whatever the budget."""
        cache = self.cache
        cache.capacity = cache.capacity or self._measure_slots()
        cache.capacity = max(cache.capacity, longest + cache.slots_per_state)
        table = self._table
        if longest > table.slots.shape[1]:
            width = max(NARROWEST_PAGE_TABLE, 1 << (longest - 1).bit_length())
            table.slots = np.pad(table.slots, ((0, 0), (0, width - table.slots.shape[1])))
            self.decoder.load_rows(table, self._running.table_rows, width)

    def _admission_order(self, rows: list[Row]) -> list[Row]:
        """Sort the rows so that those with a shared prefix are adjacent, and share slots."""
        ordered = sorted(rows, key=lambda row: row.input.key)
        cache = self.cache
        if sum(row.max_length + cache.slots_per_state for row in rows) > cache.capacity:
            # Rows whose history is cached go first, before the others can evict it.
            ordered.sort(key=lambda row: -len(cache.prefixes.match(row.input.key)))
        return ordered

    def _shrink_an_oversized_cache(self) -> None:
        """Start the cache anew if long sequences have left no room for the states of short ones.

        The running rows are then computed again, so this is done only if they are small.
        """
        count = min(self._max_rows, len(self._running) + len(self._waiting))
        if not (self.cache.slots_per_state and self.cache.crowds_out_states(count)):
            return
        waiting = itertools.islice(self._waiting, count - len(self._running))
        needed = self.cache.prefixes.slots_pinned + self._running.headroom()
        needed += sum(len(row.input) + MIN_HEADROOM for row in waiting)
        if OVERSIZED * needed < self.cache.kv.capacity:
            while self._running:
                self._preempt_newest()
            self.cache.clear()

    def _admit(self) -> None:
        """Start the waiting rows that there is room for."""
        prefill = Prefill(self._network, self.cache)
        prefixes = self.cache.prefixes
        spare_slots = self._running.headroom()
        table_rows = []
        while self._waiting and not self._running.full:
            row = self._waiting[0]
            cached = prefixes.match(row.input.key)
            spare_slots += int(headroom(len(row.logprobs), row.request.max_tokens))
            needed = prefixes.count_unpinned(cached) + len(row.input) - len(cached)
            if not self.cache.has_room(needed + spare_slots, new_row=True):
                self._budget.note_shortage(len(self._running), len(self._waiting))
                break
            table_rows.append(self._start(self._waiting.popleft(), cached, prefill))
        if table_rows:
            self._prefill(np.array(table_rows), prefill)

    def _start(self, row: Row, cached: Ints, prefill: Prefill) -> int:
        """Give the row its slots and its table row, which is returned."""
        prefixes = self.cache.prefixes
        prefixes.pin(cached)
        if self._disposable_prompt not in (None, row.input.key):
            prefixes.discard(self._disposable_prompt)
        path = prefill.add(row, cached)
        prefixes.insert(row.input.key, path)
        # A last turn's prompt serves only the next row, so memory does not grow with the batch.
        self._disposable_prompt = row.input.key if row.request.final else None
        table_row = self._running.add(row)
        self._table.slots[table_row, : len(path)] = path
        self._last_ids[table_row] = row.input.ids[-1]
        self._last_slots[table_row] = path[-1]
        self._last_positions[table_row] = len(path) - 1
        pictures = map(self._network.encode, row.input.images)
        self._position_shifts[table_row] = sum(picture.position_shift for picture in pictures)
        return table_row

    def _prefill(self, table_rows: Ints, prefill: Prefill) -> None:
        self.cache.grow(self._running.headroom())
        if prefill.states:
            self._table.states.update(zip(table_rows.tolist(), prefill.states, strict=True))
        longest = max(len(chain.path) for chain in prefill.chains)
        self.decoder.load_rows(self._table, table_rows, longest)
        is_ready, logits = prefill.run()
        self.tokens_computed += sum(len(chain.tokens) for chain in prefill.chains)
        if logits is not None:
            self._advance(table_rows[is_ready], logits)

    def _preempt_until_a_step_fits(self) -> None:
        while not self.cache.has_room(self._running.headroom(steps=1)):
            self._preempt_newest()
            self._budget.note_shortage(len(self._running), len(self._waiting))

    def _preempt_newest(self) -> None:
        newest = int(self._running.table_rows[-1])
        self._waiting.appendleft(self._stop(newest, is_finished=False))

    def _decode(self) -> None:
        self.cache.grow(len(self._running))
        table_rows = self._running.table_rows
        positions = self._last_positions[table_rows]
        slots = self._last_slots[table_rows]
        shifts = self._position_shifts[table_rows]
        step = DecodeStep(self._last_ids[table_rows], positions, slots, table_rows, shifts)
        logits, computed = self.decoder.decode(step)
        self.tokens_computed += computed
        self._advance(table_rows, logits)

    def _advance(self, table_rows: Ints, logits: Tensor) -> None:
        """Sample a token for each row. Retire the rows that it ends, and give the others a slot."""
        tokens, logprobs = self._running.sample(table_rows, logits)
        finished = self._running.append(table_rows, tokens, logprobs)
        for table_row in table_rows[finished].tolist():
            self._finished.append(self._stop(table_row, is_finished=True))
            self._may_admit = True
        table_rows = table_rows[~finished]
        tokens = tokens[~finished]
        positions = self._last_positions[table_rows]
        parents = self._last_slots[table_rows]
        # Rows with the same prefix and the same new token share that token's slot.
        _, places = first_occurrences(parents << 32 | tokens)
        slots = self.cache.allocate(pins=np.bincount(places))[places]
        self._table.slots[table_rows, positions + 1] = slots
        self._last_slots[table_rows] = slots
        self._last_positions[table_rows] = positions + 1
        self._last_ids[table_rows] = tokens

    def _stop(self, table_row: int, is_finished: bool) -> Row:
        """Take a row out of the batch. If it may go on, what has been computed of it is cached."""
        row = self._running.remove(table_row)
        path = self._table.slots[table_row, : self._last_positions[table_row] + 1].astype(np.int64)
        computed = path[: len(row.input) - 1]
        may_go_on = len(computed) and not (is_finished and row.request.final)
        if may_go_on:
            self.cache.prefixes.insert(row.input.without_last_token().key, computed)
        if (state := self._table.states.pop(table_row, None)) is not None:
            is_spare = is_finished and row.rewrites_history
            self.cache.end_state(state, computed if may_go_on else None, is_spare)
        self.cache.prefixes.unpin(path)
        return row
