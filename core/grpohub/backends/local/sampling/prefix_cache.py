"""Which token sequences the KV cache holds, and in which of its slots."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from grpohub.model.tree import Ints, PrefixIndex

_NO_SLOTS = np.empty(0, dtype=np.int64)


class PrefixCache:
    """Hands out slots, and keeps sequences until they are evicted.

    A slot is in use while a cached sequence refers to it or a running row pins it.
    Python does work only for whole sequences, so a full cache costs a decode step nothing more.
    """

    def __init__(self, on_free: Callable[[Ints], None]) -> None:
        self._on_free = on_free
        self.slots_touched = 0
        """Slots from this one on have never been handed out. Freed ones are reused first."""
        self.slots_pinned = 0
        self._sequences: OrderedDict[bytes, Ints] = OrderedDict()
        self._index = PrefixIndex()
        self._references = np.zeros(0, dtype=np.int32)
        self._pins = np.zeros(0, dtype=np.int32)
        self._free: list[int] = []

    @property
    def slots_used(self) -> int:
        return self.slots_touched - len(self._free)

    def match(self, key: bytes) -> Ints:
        """The slots of the longest cached prefix of this sequence."""
        found, length = self._index.best_match(key)
        return _NO_SLOTS if found is None else self._sequences[found][:length]

    def count_unpinned(self, slots: Ints) -> int:
        return int(np.count_nonzero(self._pins[slots] == 0))

    def unshared(self, slots: Ints) -> Ints:
        """Those of the slots that at most one cached sequence has."""
        return slots[self._references[slots] <= 1]

    def pin(self, slots: Ints) -> None:
        """Keep these distinct slots for a running row."""
        self.slots_pinned += self.count_unpinned(slots)
        self._pins[slots] += 1

    def unpin(self, slots: Ints) -> None:
        self._pins[slots] -= 1
        self.slots_pinned -= self.count_unpinned(slots)
        self._free_unused(slots)

    def allocate(self, pins: Ints) -> Ints:
        """One new slot for each entry of `pins`, pinned that many times."""
        count = len(pins)
        reused = min(count, len(self._free))
        first_fresh = self.slots_touched
        self.slots_touched += count - reused
        slots = np.empty(count, dtype=np.int64)
        slots[:reused] = self._free[len(self._free) - reused :]
        slots[reused:] = np.arange(first_fresh, self.slots_touched)
        del self._free[len(self._free) - reused :]
        if self.slots_touched > len(self._pins):
            self._pins = np.pad(self._pins, (0, self.slots_touched))
            self._references = np.pad(self._references, (0, self.slots_touched))
        self._pins[slots] = pins
        self.slots_pinned += count
        return slots

    def insert(self, key: bytes, slots: Ints) -> None:
        """Cache a sequence. It replaces a cached one that it continues."""
        found, length = self._index.best_match(key)
        if found is not None and length == len(slots):
            self._sequences.move_to_end(found)
            return
        continued = self._index.longest_prefix_of(key)
        self._references[slots] += 1
        self._sequences[key] = slots
        self._index.add(key)
        if continued is not None:
            self.discard(continued)

    def evict(self) -> bool:
        """Forget the least recently used sequence. Returns whether there was one."""
        key = next(iter(self._sequences), None)
        if key is not None:
            self.discard(key)
        return key is not None

    def discard(self, key: bytes) -> None:
        """Forget this sequence if it is cached, and free the slots that nothing else uses."""
        if (slots := self._sequences.pop(key, None)) is not None:
            self._index.remove(key)
            self._references[slots] -= 1
            self._free_unused(slots)

    def _free_unused(self, slots: Ints) -> None:
        unused = (self._references[slots] == 0) & (self._pins[slots] == 0)
        self._free += slots[unused].tolist()
        self._on_free(slots[unused])
