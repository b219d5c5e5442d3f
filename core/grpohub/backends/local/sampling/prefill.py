"""Computing the prompts of the rows that start together. A prefix that they share runs once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpohub.backends.local.sampling.cache_budget import prefill_tokens
from grpohub.backends.local.sampling.rows import Row
from grpohub.backends.local.sampling.sequence_cache import SequenceCache
from grpohub.model.device import upload
from grpohub.model.network import Network
from grpohub.model.recurrent.chains import CachedStates
from grpohub.model.recurrent.interface import State
from grpohub.model.tree import Chain, Ints, new_nodes

GENERATION_PROMPT_TOKENS = 8
"""A template that drops earlier thinking also rewrites the last few tokens of the earlier prompt.
A state that is saved this far before the prompt's end still serves the next turn."""
MIN_SHARED_TOKENS = 64
"""If a prompt computes this many cached tokens again, the state after them is saved."""


class _Piece(NamedTuple):
    """Tokens of the prompt with this index that run in one pass."""

    prompt: int
    chain: Chain


class Prefill:
    """Collects prompts, gives them their slots and states, and then runs them."""

    def __init__(self, network: Network, cache: SequenceCache) -> None:
        self._network = network
        self._cache = cache
        self._device = network.placement.device
        self.chains: list[Chain] = []
        self.states: list[State] = []
        """For a hybrid model, each prompt's own state."""
        self._slots_to_compute: set[int] = set()
        self._paths_to_save: list[Ints] = []

    def add(self, row: Row, cached: Ints) -> Ints:
        """Add a row that has pinned its `cached` slots. Returns all of its slots."""
        length = len(row.input)
        start = self._start_state(cached, length) if self._network.state_size else len(cached)
        new = self._cache.allocate(pins=np.ones(length - len(cached), dtype=np.int64))
        path = np.concatenate([cached, new])
        tokens = np.array(row.input.ids[start:], dtype=np.int64)
        self.chains.append(Chain(path, tokens, row.input.images))
        if self._network.state_size:
            self._plan_saved_states(row, path, start, len(cached))
            self._slots_to_compute.update(path[start:].tolist())
        return path

    def _start_state(self, cached: Ints, length: int) -> int:
        """Give the prompt its state. Returns the number of its tokens that need not run.

        It goes on from the latest of these: its start, a saved state, and a token that an earlier
        prompt of this prefill computes. Cached tokens after that run again, into their own slots.
        """
        cache = self._cache
        # A prompt's last token must run, to give the logits.
        saved = cache.last_saved(cached[: length - 1])
        start = len(cached)
        while start > saved and cached[start - 1] not in self._slots_to_compute:
            start -= 1
        self.states.append(
            cache.start_state(int(cached[saved - 1]) if 0 < saved == start else None)
        )
        return start

    def _plan_saved_states(self, row: Row, path: Ints, start: int, cached: int) -> None:
        """Choose where to save states, assuming that the next turn treats history as this did."""
        is_from_saved = start > 0 and path[start - 1] not in self._slots_to_compute
        row.rewrites_history = is_from_saved and start < cached < len(path)
        is_appended = is_from_saved and start == cached
        lengths = [] if is_appended else [len(path) - GENERATION_PROMPT_TOKENS]
        if cached - start >= MIN_SHARED_TOKENS:
            lengths.append(cached)
        self._paths_to_save += [path[:n] for n in sorted(lengths) if start < n < len(path)]

    def run(self) -> tuple[NDArray[np.bool_], Tensor | None]:
        """Which prompts' last tokens were computed, and the logits of those.

        A prompt that was cached whole gets its logits from the next decode step.
        """
        last_slots = np.array([chain.path[-1] for chain in self.chains])
        passes = list(_split(self.chains, prefill_tokens(self._device), self._end_of_cut))
        wanted_states = self._wanted_states(last_slots)
        last_hidden = []
        places: dict[int, int] = {}
        for number, pieces in enumerate(passes):
            chains = [piece.chain for piece in pieces]
            slots = new_nodes(chains)
            states = self._cached_states(pieces, slots, wanted_states, passes[number + 1 :])
            hidden = self._network.chain_states(chains, self._cache.kv, states)
            ends = np.flatnonzero(np.isin(slots, last_slots))
            last_hidden.append(hidden[upload(ends, self._device)])
            for slot in slots[ends].tolist():
                places[slot] = len(places)
        is_ready = np.isin(last_slots, list(places))
        if not places:
            return is_ready, None
        order = np.array([places[slot] for slot in last_slots[is_ready].tolist()])
        return is_ready, self._network.logits(torch.cat(last_hidden))[upload(order, self._device)]

    def _end_of_cut(self, chain: Chain, wanted: int) -> int:
        """The first length from this one on at which a pass may end on the chain's path."""
        for span in chain.images:
            if span.start < wanted < span.end and self._network.encode(span).bidirectional:
                return span.end
        return wanted

    def _wanted_states(self, last_slots: Ints) -> list[tuple[int, State]]:
        """Each row's state at the end of its prompt, and the states to save for later rows."""
        if not self.states:
            return []
        for path in self._paths_to_save:
            self._cache.reserve_state(path)
        saved = self._cache.saved_states
        slots = {int(path[-1]) for path in self._paths_to_save} & saved.keys()
        own = zip(last_slots.tolist(), self.states, strict=True)
        return [*own, *((slot, saved[slot]) for slot in slots)]

    def _cached_states(
        self,
        pieces: list[_Piece],
        slots: Ints,
        wanted: list[tuple[int, State]],
        later_passes: list[list[_Piece]],
    ) -> CachedStates | None:
        """The states of one pass. A row that goes on in a later pass keeps its place in its own."""
        if not self.states:
            return None
        later = [(p.chain.parent, self.states[p.prompt]) for part in later_passes for p in part]
        computed = set(slots.tolist())
        final = [(slot, state) for slot, state in (*wanted, *later) if slot in computed]
        return CachedStates([self.states[piece.prompt] for piece in pieces], final)


def _split(
    chains: list[Chain], budget: int, end_of_cut: Callable[[Chain, int], int]
) -> Iterator[list[_Piece]]:
    """The chains' new tokens in order, in passes that end as soon after `budget` as they may."""
    pieces: list[_Piece] = []
    room = budget
    for prompt, chain in enumerate(chains):
        path, tokens, images = chain
        while len(tokens):
            start = len(path) - len(tokens)
            end = min(end_of_cut(chain, start + room), len(path))
            pieces.append(_Piece(prompt, Chain(path[:end], tokens[: end - start], images)))
            tokens = tokens[end - start :]
            room -= end - start
            if room <= 0:
                yield pieces
                pieces = []
                room = budget
    if pieces:
        yield pieces
