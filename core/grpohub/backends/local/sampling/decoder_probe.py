"""Choosing the fastest decoder whose logits agree with those of the plain one.

The probe runs every batch size that the run can have. So it also compiles all kernels and captures
all CUDA graphs, before the trainer uses the GPU.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from grpohub.backends.local.sampling import cuda_graphs
from grpohub.backends.local.sampling.decoders import (
    NARROWEST_PAGE_TABLE,
    Decoder,
    DecodeStep,
    PagedDecoder,
    PageTable,
    PlainDecoder,
    padded_size,
)
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.kernel_catalog import NAMES
from grpohub.model.kernels.comparing import require_close, warn_of_fallback
from grpohub.model.network import Network
from grpohub.model.probe import LOGITS_TOLERANCE

CUDA_GRAPHS = "CUDA graphs"
ROWS = 4
"""The rest of each batch is padding, because a hybrid model's states are large."""
STEPS = 3


@torch.inference_mode()
def choose_decoder(network: Network, cache: KVCache, max_rows: int) -> tuple[Decoder, list[str]]:
    """The decoder, and the names of the fast paths that it uses."""
    plain = PlainDecoder(network, cache)
    kernels = network.kernels
    names = kernels.names("decode_experts")
    if not kernels.decode_attention or (network.state_specs and not kernels.decode_recurrence):
        return plain, names
    expected = _decode_from_scratch(network, cache, plain, plain.decode)
    # The largest graph comes first, so that the others fit in its memory.
    sizes = sorted({padded_size(rows + 1) for rows in range(max_rows)}, reverse=True)

    def logits_at(decoder: PagedDecoder, size: int) -> Tensor:
        decode = functools.partial(decoder.decode, size=size)
        return _decode_from_scratch(network, cache, decoder, decode)

    def check(decoder: PagedDecoder) -> None:
        for size in sizes:
            require_close(
                logits_at(decoder, size), expected, LOGITS_TOLERANCE[network.placement.dtype]
            )

    paged = PagedDecoder(network, cache)
    # A compiler, a driver or third-party model code can fail in any way.
    try:
        check(paged)
    except Exception as error:
        warn_of_fallback(NAMES["decode_attention"], error)
        return plain, names
    names = kernels.names("decode_attention", "decode_recurrence", "decode_experts")
    if (graphs := cuda_graphs.graphs_for(network.placement.device)) is None:
        return paged, names
    graphed = PagedDecoder(network, cache, graphs)
    try:
        # A sync is the common cause of a failed capture, which can leave CUDA unusable.
        with cuda_graphs.forbidding_host_syncs():
            for size in sizes:
                logits_at(paged, size)
        check(graphed)
    except Exception as error:
        warn_of_fallback(CUDA_GRAPHS, error)
        return paged, names
    return graphed, [*names, CUDA_GRAPHS]


def _decode_from_scratch(
    network: Network,
    cache: KVCache,
    decoder: Decoder,
    decode: Callable[[DecodeStep], tuple[Tensor, int]],
) -> Tensor:
    """The logits of a few steps. The cache and the page table move before each, as in a run."""
    rows = np.arange(ROWS)
    table = PageTable(np.zeros((ROWS, 0), dtype=np.int32), states={})
    if network.state_size:
        device = network.placement.device
        table.states = {row: torch.zeros(network.state_size, device=device) for row in range(ROWS)}
    logits = []
    try:
        for position in range(STEPS):
            cache.grow((position + 1) * ROWS, slots_to_keep=position * ROWS)
            slots = position * ROWS + rows
            table.slots = np.pad(table.slots, ((0, 0), (0, NARROWEST_PAGE_TABLE)))
            table.slots[:, position] = slots
            decoder.load_rows(table, rows, position + 1)
            logits.append(decode(DecodeStep(slots + 1, np.full(ROWS, position), slots, rows))[0])
    finally:
        cache.release()
        table.states.clear()
    return torch.stack(logits)
