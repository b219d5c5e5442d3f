"""Choosing the fastest decoder whose logits agree with those of the plain one."""

import numpy as np
import torch
from torch import Tensor

from grpohub.policy.attention.kv_cache import KVCache
from grpohub.policy.attention.paged import PagedBatch, paged_pass
from grpohub.policy.kernels.catalog import NAMES
from grpohub.policy.kernels.probes import require_close, warn_of_fallback
from grpohub.policy.network import Network
from grpohub.policy.probe import LOGITS_TOLERANCE
from grpohub.sampling.cuda_graphs import SMALLEST_BATCH, forbidding_host_syncs
from grpohub.sampling.decoders import Decoder, DecodeStep, PagedDecoder, PlainDecoder

CUDA_GRAPHS = "CUDA graphs"
_ROWS = SMALLEST_BATCH
_STEPS = 3


@torch.inference_mode()
def choose_decoder(network: Network, cache: KVCache) -> tuple[Decoder, list[str]]:
    """The decoder, and the names of the fast paths that it uses."""
    plain = PlainDecoder(network, cache)
    if network.kernels.decode_attention is None:
        return plain, []
    expected = _decode_from_scratch(plain, cache)
    tolerance = LOGITS_TOLERANCE[network.placement.dtype]
    paged = PagedDecoder(network, cache, cuda_graphs=False)
    names = [NAMES["decode_attention"]]
    # A compiler, a driver or third-party model code can fail in any way.
    try:
        require_close(_decode_from_scratch(paged, cache), expected, tolerance)
    except Exception as error:
        warn_of_fallback(names[0], error)
        return plain, []
    if network.placement.device.type != "cuda":
        return paged, names
    try:
        _require_no_host_sync(network)
        graphed = PagedDecoder(network, cache, cuda_graphs=True)
        require_close(_decode_from_scratch(graphed, cache), expected, tolerance)
    except Exception as error:
        warn_of_fallback(CUDA_GRAPHS, error)
        return paged, names
    return graphed, [*names, CUDA_GRAPHS]


def _decode_from_scratch(decoder: Decoder, cache: KVCache) -> Tensor:
    """The logits of a few steps. The cache moves before each, as it does in a run."""
    rows = np.arange(_ROWS)
    page_table = np.zeros((_ROWS, 16), dtype=np.int32)
    decoder.load_rows(page_table, rows, _STEPS)
    logits = []
    try:
        for position in range(_STEPS):
            cache.grow((position + 1) * _ROWS, slots_to_keep=position * _ROWS)
            slots = position * _ROWS + rows
            page_table[:, position] = slots
            step = DecodeStep(slots + 1, np.full(_ROWS, position), slots, rows)
            logits.append(decoder.decode(step)[0])
    finally:
        cache.release()
    return torch.stack(logits)


def _require_no_host_sync(network: Network) -> None:
    """Rule out the common cause of a failed capture, which can leave CUDA unusable."""
    device = network.placement.device
    kernel = network.kernels.decode_attention
    assert kernel is not None
    cache = KVCache(network.attention_specs, device)
    cache.grow(1)
    zeros = torch.zeros(_ROWS, dtype=torch.int64, device=device)
    page_table = torch.zeros(1, 16, dtype=torch.int32, device=device)
    batch = PagedBatch(cache, page_table, table_rows=zeros, positions=zeros)
    # The first pass may compile and tune kernels, which waits for the GPU.
    network.tree_states(paged_pass(zeros, batch, kernel))
    with forbidding_host_syncs():
        network.tree_states(paged_pass(zeros, batch, kernel))
