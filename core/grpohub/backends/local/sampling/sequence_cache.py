"""The sampler's KV cache slots and recurrent states, which share one memory budget.

A running row of a hybrid model has a state of its own. A state cannot be cut back to an earlier
token, so a later row reuses a cached prefix only from a slot whose state was saved.
"""

import math
from collections import OrderedDict

import numpy as np
import torch

from grpohub.backends.local.sampling.prefix_cache import PrefixCache
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.network import Network
from grpohub.model.recurrent.interface import State
from grpohub.model.tree import Ints, key_length

GROWTH = 2
GROWTH_BESIDE_STATES = 1.25
"""The KV cache grows by these factors. A hybrid model's grows less, to leave room for states."""


class SequenceCache:
    """Counts all sizes in slots. When it is full, it evicts what no running row needs."""

    def __init__(self, network: Network) -> None:
        self._device = network.placement.device
        self._state_size = network.state_size
        state_bytes = network.state_size * torch.float32.itemsize
        self.slots_per_state = math.ceil(state_bytes / network.cache_bytes_per_token)
        self.kv = KVCache(network.attention_specs, self._device)
        self.capacity = 0
        self.clear()

    def clear(self) -> None:
        """Forget what is cached, and free the memory."""
        self.kv.release()
        self.prefixes = PrefixCache(on_free=self._drop_states)
        self.saved_states: OrderedDict[int, State] = OrderedDict()
        """The state after the token in each of these slots. The least recently used comes first."""
        self._spare_states: set[int] = set()
        """The saved states that are unlikely to serve again. They go before anything else."""
        self._running_states = 0

    def has_room(self, slots: int, new_row: bool = False) -> bool:
        """Whether the running rows can pin this many more slots, and a new one have its state."""
        slots += self.prefixes.slots_pinned
        states = self._running_states
        if new_row and self.slots_per_state:
            slots = max(slots, self._slots_taken)
            states += 1
        return slots + states * self.slots_per_state <= self.capacity

    def allocate(self, pins: Ints) -> Ints:
        """One new slot for each entry of `pins`, pinned that many times."""
        while self.prefixes.slots_used + len(pins) > self._slot_limit:
            if self._spare_states or not self.prefixes.evict():
                self._evict_state()
        return self.prefixes.allocate(pins)

    def grow(self, spare_slots: int) -> None:
        """Give every slot that has been handed out its memory, with room to spare."""
        touched = self.prefixes.slots_touched
        if touched > self.kv.capacity:
            growth = GROWTH_BESIDE_STATES if self.slots_per_state else GROWTH
            self.kv.grow(min(int(growth * (touched + spare_slots)), self._slot_limit), touched)

    def crowds_out_states(self, rows: int) -> bool:
        """Whether the KV cache has taken memory that the states of this many rows need."""
        has_room = self.kv.capacity + rows * self.slots_per_state <= self.capacity
        return not has_room and self.kv.capacity > 2 * self.slots_per_state

    def last_saved(self, slots: Ints) -> int:
        """The length of the longest prefix of these slots whose state is saved."""
        saved = np.fromiter(self.saved_states, dtype=np.int64)
        places = np.flatnonzero(np.isin(slots, saved))
        return int(places[-1]) + 1 if len(places) else 0

    def keep_state_for(self, key: bytes) -> bool:
        """Whether a saved state covers most of this sequence. If so, it is evicted last."""
        if not self.saved_states:
            return False
        slots = self.prefixes.match(key)
        saved = self.last_saved(slots)
        is_covered = 2 * saved > key_length(key)
        if is_covered:
            self.saved_states.move_to_end(int(slots[saved - 1]))
            self._spare_states.discard(int(slots[saved - 1]))
        return is_covered

    def start_state(self, after_slot: int | None) -> State:
        """A running row's own state: a copy of a saved one, or an empty one."""
        source = None
        if after_slot is not None:
            source = self.saved_states[after_slot]
            # Most saved states serve one row, while the others still wait for theirs.
            self._spare_states.add(after_slot)
        self._make_room_for_state()
        self._running_states += 1
        return self._empty_state() if source is None else source.clone()

    def end_state(self, state: State, path: Ints | None, is_spare: bool) -> None:
        """Take back a running row's state. With the `path` that it has seen, it is saved."""
        self._running_states -= 1
        if path is not None:
            self._save(path, state)
            if is_spare:
                self._spare_states.add(int(path[-1]))

    def reserve_state(self, path: Ints) -> None:
        """Add a saved state for this path, if there is room. The caller must fill it."""
        if int(path[-1]) not in self.saved_states and self._make_room_for_state():
            self._save(path, self._empty_state())

    def _save(self, path: Ints, state: State) -> None:
        """Save a state, and drop the path's earlier ones, except the last and the shared ones."""
        earlier = path[: max(0, self.last_saved(path[:-1]) - 1)]
        self._drop_states(self.prefixes.unshared(earlier))
        self.saved_states[int(path[-1])] = state

    def _drop_states(self, slots: Ints) -> None:
        if self.saved_states:
            for slot in self.saved_states.keys() & slots.tolist():
                del self.saved_states[slot]
                self._spare_states.discard(slot)

    def _evict_state(self) -> None:
        slot = self._spare_states.pop() if self._spare_states else next(iter(self.saved_states))
        del self.saved_states[slot]

    def _make_room_for_state(self) -> bool:
        while self._slots_taken + self.slots_per_state > self._slot_limit:
            if not self.saved_states:
                return False
            self._evict_state()
        return True

    def _empty_state(self) -> State:
        return torch.zeros(self._state_size, device=self._device)

    @property
    def _slots_taken(self) -> int:
        """The slots whose memory is allocated. Even the free ones are of no use to a state."""
        return max(self.kv.capacity, self.prefixes.slots_touched)

    @property
    def _slot_limit(self) -> int:
        states = self._running_states + len(self.saved_states)
        return self.capacity - states * self.slots_per_state
