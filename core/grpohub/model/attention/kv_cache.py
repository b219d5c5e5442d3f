"""The memory of the KV cache: a key and a value for each slot in each attention layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.device import upload


class KVCache:
    """Holds no memory until `grow` is called. A slot stores one token."""

    def __init__(self, specs: Sequence[AttentionSpec], device: torch.device) -> None:
        self._specs = specs
        self._device = device
        self.addresses = torch.zeros(len(specs), 2, dtype=torch.int64, device=device)
        """Where each layer's keys and values start in memory.

        The decode kernel finds the cache through this tensor. So a CUDA graph stays valid when
        the cache grows, or is freed and allocated again.
        """
        self.release()

    def release(self) -> None:
        """Free the memory, and lose the contents."""
        self.capacity = 0
        self.layers = [self._allocate(spec, 0) for spec in self._specs]

    def grow(self, capacity: int, slots_to_keep: int = 0) -> None:
        """Move to a larger allocation one layer at a time, and keep the first slots' contents."""
        kept = min(slots_to_keep, self.capacity)
        for layer, spec in enumerate(self._specs):
            keys, values = self._allocate(spec, capacity)
            keys[:kept] = self.layers[layer][0][:kept]
            values[:kept] = self.layers[layer][1][:kept]
            self.layers[layer] = (keys, values)
        self.capacity = capacity
        addresses = [[keys.data_ptr(), values.data_ptr()] for keys, values in self.layers]
        self.addresses.copy_(upload(np.array(addresses), self._device))

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, and return all those of the layer."""
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _allocate(self, spec: AttentionSpec, capacity: int) -> tuple[Tensor, Tensor]:
        keys, values = (
            torch.empty(capacity, spec.kv_heads, size, dtype=spec.dtype, device=self._device)
            for size in (spec.key_size, spec.value_size)
        )
        return keys, values
