"""How much memory the local sampler's cache may take."""

import logging

import torch

from grpohub.model.attention.varlen import MAX_KEYS_PER_CALL
from grpohub.model.network import Network

log = logging.getLogger(__name__)

PREFILL_TOKENS = 1024
PREFILL_TOKENS_ON_CUDA = 8192
DEFAULT_BYTES = 2**31
"""The KV cache budget on a device that does not report its free memory."""
SHARE_OF_FREE_MEMORY = 0.9
SHARE_WITH_OVERLAP = 0.25
_PREFILL_BYTES_PER_FEATURE = 64
"""A generous bound on the activations that are alive at once, per token and hidden feature."""
_COPIES_OF_LOGITS = 4


def prefill_tokens(device: torch.device) -> int:
    """The most prompt tokens in one forward pass."""
    return PREFILL_TOKENS_ON_CUDA if device.type == "cuda" else PREFILL_TOKENS


class CacheBudget:
    """The size of the cache: `fixed_bytes` if given, or else a share of a GPU's free memory."""

    def __init__(
        self, network: Network, max_rows: int, fixed_bytes: int | None, overlap: bool
    ) -> None:
        self._network = network
        self._max_rows = max_rows
        self._fixed_bytes = fixed_bytes
        self._share = SHARE_WITH_OVERLAP if overlap else SHARE_OF_FREE_MEMORY
        self._has_noted_shortage = False

    def measure(self) -> int:
        """The budget in bytes. Call it while the cache holds no memory."""
        if self._fixed_bytes is not None:
            return self._fixed_bytes
        free = free_memory(self._network.placement.device)
        if free is None:
            return DEFAULT_BYTES
        # The workspace is an upper bound, which must not leave a small card without a cache.
        return int(self._share * max(free - self._workspace_bytes(), free / 4))

    def note_shortage(self, running: int, waiting: int) -> None:
        """Say once that rows wait for the cache, and not for `sampling.max_rows`."""
        if self._has_noted_shortage:
            return
        self._has_noted_shortage = True
        log.info(
            "The KV cache admits only %d of %d sequences at once, so the rest wait. "
            "sampling.cache_gb sets its size.",
            running,
            running + waiting,
        )

    def _workspace_bytes(self) -> int:
        """The memory that sampling needs besides the cache."""
        network = self._network
        config = network.model.config.get_text_config()
        logits = _COPIES_OF_LOGITS * self._max_rows * getattr(config, "vocab_size", 0) * 4
        features = prefill_tokens(network.placement.device) * getattr(config, "hidden_size", 0)
        layer_bytes = max((spec.bytes_per_token for spec in network.attention_specs), default=0)
        return logits + features * _PREFILL_BYTES_PER_FEATURE + MAX_KEYS_PER_CALL * layer_bytes


def free_memory(device: torch.device) -> int | None:
    """The bytes that can still be allocated on a CUDA device. None for any other."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
