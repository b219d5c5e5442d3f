"""The Triton decode kernel: on a GPU if there is one, and else under Triton's interpreter."""

import numpy as np
import pytest
import torch

import tiny
from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.attention.paged import NO_SLOT, PagedBatch, row_addresses
from references import attention_in_float64

triton_decode = pytest.importorskip("grpohub.model.attention.triton_decode")

DEVICE = torch.device(tiny.DEVICES[-1])
# The interpreter computes with numpy, which has no bfloat16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

SPECS = {
    "qwen2.5-0.5b": AttentionSpec(14, 2, 64, 64, torch.float32, 0.125),
    "qwen3, 16 bits": AttentionSpec(8, 2, 128, 128, HALF, 0.09),
    "no grouping, odd size": AttentionSpec(2, 2, 96, 96, torch.float32, 0.1),
    "one KV head for 20": AttentionSpec(20, 1, 64, 64, torch.float32, 0.125),
    "sliding window": AttentionSpec(4, 2, 128, 128, torch.float32, 0.09, window=70),
    "gemma2": AttentionSpec(2, 1, 256, 256, torch.float32, 0.3, window=33, softcap=2.0),
    "gpt-oss": AttentionSpec(16, 2, 64, 64, torch.float32, 0.125, window=128, has_sinks=True),
    "smaller values": AttentionSpec(2, 2, 192, 128, torch.float32, 0.07),
}


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("name", SPECS)
def test_it_equals_float64_attention_and_caches_the_new_token(name, splits, monkeypatch):
    monkeypatch.setattr(triton_decode, "MAX_SPLITS", splits)
    spec = SPECS[name]
    torch.manual_seed(0)
    slots = torch.randperm(400)
    shared = slots[:130]
    paths = [
        torch.cat([shared, slots[130:200]]),
        torch.cat([shared, slots[200:201]]),
        torch.cat([shared[:60], slots[201:205]]),
        slots[205:206],
    ]
    table_rows = np.array([3, 0, 4, 1])
    page_table = torch.full((5, 256), 399, dtype=torch.int32)
    for row, path in zip(table_rows, paths, strict=True):
        page_table[row, : len(path) - 1] = path[:-1]
    positions = torch.tensor([len(path) - 1 for path in paths])
    new_slots = torch.stack([path[-1] for path in paths])
    sinks = [3 + torch.randn(spec.heads)] if spec.has_sinks else []
    query = torch.randn(5, spec.heads, spec.key_size).to(spec.dtype)
    keys = torch.randn(400, spec.kv_heads, spec.key_size).to(spec.dtype)
    values = torch.randn(400, spec.kv_heads, spec.value_size).to(spec.dtype)

    # Every slot that the kernel must not read, or must write first, holds NaN.
    cache = KVCache([spec, spec], DEVICE)
    cache.grow(400)
    for tensor in (*cache.layers[0], *cache.layers[1]):
        tensor.fill_(torch.nan)
    old_slots = torch.cat([path[:-1] for path in paths]).unique()
    cache.write(1, *(x.to(DEVICE) for x in (old_slots, keys[old_slots], values[old_slots])))
    # The last row is padding, whose key and value must not be stored.
    page_table = page_table.to(DEVICE)
    fields = (
        [*positions, 0],
        [*new_slots, NO_SLOT],
        row_addresses(page_table, np.append(table_rows, table_rows[0])),
    )
    batch = PagedBatch(cache, *(torch.tensor(field, device=DEVICE) for field in fields))
    written = [*new_slots.tolist(), 0]
    inputs = (x.to(DEVICE) for x in (query, keys[written], values[written], *sinks))
    found = triton_decode.decode_attention(batch, 1, spec, *inputs).cpu()

    for row, path in enumerate(paths):
        expected = attention_in_float64(
            spec, query[row : row + 1], keys[path], values[path], *sinks
        )
        assert page_table[table_rows[row], : len(path)].tolist() == path.tolist()
        assert tiny.relative_error(found[row].double(), expected[0]) < TOLERANCE[spec.dtype]
    for cached, whole in zip(cache.layers[1], (keys, values), strict=True):
        assert torch.equal(cached.cpu()[new_slots], whole[new_slots])
    assert all(tensor.isnan().all() for tensor in cache.layers[0])
