"""Continuous batching over a paged KV cache with prefix caching.

Every distinct prefix is computed and stored once. So a group shares its prompt, rows that are
still identical share their slots, and a later turn finds its history in the cache.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from grpohub.policy.attention.kv_cache import KVCache
from grpohub.policy.network import Network
from grpohub.policy.tree import Chain, Ints, first_occurrences, sequence_key
from grpohub.sampling.cache_budget import CacheBudget, prefill_tokens
from grpohub.sampling.decoder_probe import choose_decoder
from grpohub.sampling.decoders import DecodeStep, PageTable
from grpohub.sampling.prefix_cache import PrefixCache
from grpohub.sampling.rows import Row
from grpohub.sampling.running_rows import RunningRows

NARROWEST_PAGE_TABLE = 4096
"""A wider table needs new CUDA graphs, so its width starts high and doubles."""


class Engine:
    """Decodes at most `max_rows` rows at once.

    A row is admitted only if the cache can hold it up to its token limit, so none is preempted.
    The last token of a running row has a slot in the page table, but has not been computed yet.
    """

    def __init__(self, network: Network, max_rows: int, budget: CacheBudget) -> None:
        self._network = network
        self._device = network.placement.device
        self._max_rows = max_rows
        self._budget = budget
        self.kv_cache = KVCache(network.attention_specs, self._device)
        self.decoder, decoder_names = choose_decoder(network, self.kv_cache)
        attention_names = network.kernels.names("varlen_attention")
        self.fast_paths = ["prefix caching", *attention_names, *decoder_names]
        self.tokens_computed = 0
        self._page_table: PageTable = np.zeros((max_rows, 0), dtype=np.int32)
        self._last_ids = np.zeros(max_rows, dtype=np.int64)
        self._last_slots = np.zeros(max_rows, dtype=np.int64)
        self._last_positions = np.zeros(max_rows, dtype=np.int64)
        self.clear()

    def clear(self) -> None:
        """Forget what is cached, and free the cache's memory."""
        self.kv_cache.release()
        self.prefix_cache = PrefixCache(capacity=0)
        self._waiting: deque[Row] = deque()
        self._running = RunningRows(self._max_rows)
        self._finished: list[Row] = []
        self._may_admit = False
        """Whether a row has arrived or left since the last admission."""
        self._reserved_slots = 0
        """The number of slots that the running rows may still need."""
        self._disposable_prompt: bytes | None = None

    def sequences_that_fit(self, length: int) -> int:
        """How many sequences of this length the cache could hold now, if they shared nothing."""
        return self._budget.measure() // (length * self._network.cache_bytes_per_token)

    def add(self, rows: list[Row]) -> None:
        """Queue rows. They join the running batch as soon as there is room."""
        self._make_room(max(row.max_length for row in rows))
        self._waiting += self._admission_order(rows)
        self._may_admit = True

    def step(self) -> list[Row]:
        """Admit the rows that fit, decode one token for each row, and return those that ended."""
        if self._waiting and self._may_admit:
            self._may_admit = False
            self._admit()
        if self._running:
            self._decode()
        finished = self._finished
        self._finished = []
        return finished

    def _make_room(self, longest: int) -> None:
        cache = self.prefix_cache
        if not cache.capacity:
            cache.capacity = self._budget.measure() // self._network.cache_bytes_per_token
        cache.capacity = max(cache.capacity, longest)
        if longest > self._page_table.shape[1]:
            width = max(NARROWEST_PAGE_TABLE, 1 << (longest - 1).bit_length())
            padding = ((0, 0), (0, width - self._page_table.shape[1]))
            self._page_table = np.pad(self._page_table, padding)
            self.decoder.load_rows(self._page_table, self._running.table_rows, width)

    def _admission_order(self, rows: list[Row]) -> list[Row]:
        """Sort the rows so that those with a shared prefix are adjacent, and share slots."""
        ordered = sorted(rows, key=lambda row: row.prompt_key)
        cache = self.prefix_cache
        if sum(row.max_length for row in rows) > cache.capacity:
            # Rows whose history is cached go first, before the others can evict it.
            ordered.sort(key=lambda row: -len(cache.match(row.prompt_key)))
        return ordered

    def _admit(self) -> None:
        """Start the waiting rows that there is room for."""
        waiting = self._waiting
        chains: dict[int, Chain] = {}
        while waiting and not self._running.full:
            chain = self._allocate_prompt(waiting[0])
            if chain is None:
                self._budget.note_shortage(len(self._running), len(waiting))
                break
            row = waiting.popleft()
            table_row = self._running.add(row)
            self._page_table[table_row, : len(chain.path)] = chain.path
            self._last_ids[table_row] = row.ids[-1]
            self._last_slots[table_row] = chain.path[-1]
            self._last_positions[table_row] = len(row.ids) - 1
            chains[table_row] = chain
        if chains:
            self._grow_kv_cache()
            longest = max(len(chain.path) for chain in chains.values())
            self.decoder.load_rows(self._page_table, np.array(list(chains)), longest)
            self._prefill(chains)

    def _allocate_prompt(self, row: Row) -> Chain | None:
        """Give the row's prompt its slots, if the row fits. The chain has the tokens to compute."""
        cache = self.prefix_cache
        cached = cache.match(row.prompt_key)
        tokens = np.array(row.ids[len(cached) :], dtype=np.int64)
        future_slots = row.request.max_tokens - 1
        needed = cache.count_unpinned(cached) + len(tokens) + future_slots
        if cache.slots_pinned + self._reserved_slots + needed > cache.capacity:
            return None
        self._reserved_slots += future_slots
        cache.pin(cached)
        if self._disposable_prompt not in (None, row.prompt_key):
            cache.discard(self._disposable_prompt)
        path = np.concatenate([cached, cache.allocate(np.ones_like(tokens))])
        cache.insert(row.prompt_key, path)
        # A last turn's prompt serves only the next row, so memory does not grow with the batch.
        self._disposable_prompt = row.prompt_key if row.request.final else None
        return Chain(path, tokens)

    def _grow_kv_cache(self) -> None:
        cache = self.prefix_cache
        needed = max(cache.slots_touched, cache.slots_used + self._reserved_slots)
        needed = min(needed, cache.capacity)
        if needed > self.kv_cache.capacity:
            self.kv_cache.grow(min(2 * needed, cache.capacity), cache.slots_touched)

    def _prefill(self, chains: dict[int, Chain]) -> None:
        """Compute the prompts' new tokens, and sample for the rows whose last token is among them.

        A row whose whole prompt was cached gets its logits from the next decode step.
        """
        table_rows = np.array(list(chains))
        last_slots = np.array([chain.path[-1] for chain in chains.values()])
        last_states = []
        places: dict[int, int] = {}
        for part in _split_chains(list(chains.values()), prefill_tokens(self._device)):
            states = self._network.chain_states(part, self.kv_cache)
            self.tokens_computed += len(states)
            slots = np.concatenate([path[-len(tokens) :] for path, tokens in part])
            ends = np.flatnonzero(np.isin(slots, last_slots))
            last_states.append(states[torch.from_numpy(ends)])
            for slot in slots[ends].tolist():
                places[slot] = len(places)
        if places:
            is_ready = np.isin(last_slots, list(places))
            logits = self._network.logits(torch.cat(last_states))
            logits = logits[[places[slot] for slot in last_slots[is_ready].tolist()]]
            token_sampler = self._running.next_token_sampler(table_rows[is_ready], self._device)
            self._advance(table_rows[is_ready], *token_sampler.sample(logits))

    def _decode(self) -> None:
        table_rows = self._running.table_rows
        positions = self._last_positions[table_rows]
        slots = self._last_slots[table_rows]
        token_sampler = self._running.next_token_sampler(table_rows, self._device)
        step = DecodeStep(self._last_ids[table_rows], positions, slots, table_rows)
        logits, computed = self.decoder.decode(step)
        self.tokens_computed += computed
        self._advance(table_rows, *token_sampler.sample(logits))

    def _advance(self, table_rows: Ints, tokens: Ints, logprobs: np.ndarray) -> None:
        """Retire the rows that these tokens finished, and give the others' tokens a slot."""
        finished = self._running.append(table_rows, tokens, logprobs)
        for table_row in table_rows[finished].tolist():
            self._retire(table_row)
        table_rows = table_rows[~finished]
        tokens = tokens[~finished]
        positions = self._last_positions[table_rows]
        parents = self._last_slots[table_rows]
        _, places = first_occurrences(parents << 32 | tokens)
        slots = self.prefix_cache.allocate(pins=np.bincount(places))[places]
        self._reserved_slots -= len(table_rows)
        self._page_table[table_rows, positions + 1] = slots
        self._last_slots[table_rows] = slots
        self._last_positions[table_rows] = positions + 1
        self._last_ids[table_rows] = tokens

    def _retire(self, table_row: int) -> None:
        row = self._running.remove(table_row)
        path = self._page_table[table_row, : len(row.ids) - 1].astype(np.int64)
        if not row.request.final:
            self.prefix_cache.insert(sequence_key(row.ids[:-1]), path)
        self.prefix_cache.unpin(path)
        self._reserved_slots -= row.max_length - len(row.ids)
        self._finished.append(row)
        self._may_admit = True


def _split_chains(chains: list[Chain], budget: int) -> Iterator[list[Chain]]:
    """The chains' new tokens in order, in passes of at most `budget` tokens."""
    part: list[Chain] = []
    room = budget
    for path, tokens in chains:
        while len(tokens):
            taken = tokens[:room]
            tokens = tokens[room:]
            part.append(Chain(path[: len(path) - len(tokens)], taken))
            room -= len(taken)
            if not room:
                yield part
                part = []
                room = budget
    if part:
        yield part
