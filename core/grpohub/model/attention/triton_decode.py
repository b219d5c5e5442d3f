"""Paged decode attention in Triton: one query for each sequence, against the KV cache in place.

It follows flash-decoding. Each program covers one sequence, one KV head and one split of the keys,
with an online softmax. A small batch is split more, so that it still fills the GPU.
Lengths, slots and the addresses of the cache and the page table are all read on the device. So one
CUDA graph serves every sequence length and every size of cache.
"""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.paged import PagedBatch
from grpohub.model.triton_launching import on_device_of, strided

TARGET_PROGRAMS = 512
"""About four for each multiprocessor of a large GPU."""
MAX_SPLITS = 32
KEY_BLOCK_BYTES = 16_384
"""With its values and double buffering, such a block fits the shared memory of a consumer GPU."""
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}
_MIN_DOT_SIZE = 16


def decode_attention(
    batch: PagedBatch,
    layer: int,
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Cache the new `key` and `value`, and attend from `query` [batch, heads, head size]."""
    rows = len(query)
    sizes = kernel_constants(spec, rows)
    splits = sizes["SPLITS"]
    table = (batch.paths, batch.positions)
    cache = (batch.cache.addresses, layer)
    output = query.new_empty(rows, spec.heads, spec.value_size)
    partial_outputs = query.new_empty(
        rows, spec.heads, splits, spec.value_size, dtype=torch.float32
    )
    log_sums = query.new_empty(rows, spec.heads, splits, dtype=torch.float32)
    with on_device_of(query):
        write_kernel[rows, spec.kv_heads](
            *strided(key),
            *strided(value),
            batch.slots,
            *cache,
            *table,
            **constants_of(write_kernel, sizes),
        )
        attention_kernel[rows, spec.kv_heads, splits](
            query.contiguous(),
            sinks,
            output if splits == 1 else partial_outputs,
            log_sums,
            *cache,
            *table,
            spec.scale,
            **sizes,
            **LAUNCH_OPTIONS,
        )
        if splits > 1:
            merge_kernel[(rows * spec.heads,)](
                partial_outputs, log_sums, output, **constants_of(merge_kernel, sizes)
            )
    return output


def kernel_constants(spec: AttentionSpec, rows: int) -> dict[str, Any]:
    """The kernels' compile-time arguments for a batch of this size."""
    group = spec.heads // spec.kv_heads
    padded_key_size = _padded(spec.key_size)
    padded_value_size = _padded(spec.value_size)
    head_bytes = max(padded_key_size, padded_value_size) * spec.dtype.itemsize
    splits = triton.next_power_of_2(triton.cdiv(TARGET_PROGRAMS, rows * spec.kv_heads))
    return {
        "KV_HEADS": spec.kv_heads,
        "GROUP": group,
        "KEY_SIZE": spec.key_size,
        "VALUE_SIZE": spec.value_size,
        "PADDED_GROUP": _padded(group),
        "PADDED_KEY_SIZE": padded_key_size,
        "PADDED_VALUE_SIZE": padded_value_size,
        "WINDOW": spec.window or 0,
        "SOFTCAP": float(spec.softcap or 0),
        "BLOCK": min(64, max(_MIN_DOT_SIZE, KEY_BLOCK_BYTES // head_bytes)),
        "SPLITS": min(MAX_SPLITS, splits),
    }


def constants_of(kernel: triton.JITFunction, constants: dict[str, Any]) -> dict[str, Any]:
    """Those of the compile-time arguments that this kernel takes."""
    return {name: value for name, value in constants.items() if name in kernel.arg_names}


def _padded(size: int) -> int:
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(size))


@triton.jit
def _pointer(addresses, index, dtype: tl.constexpr):
    # torch aligns its allocations. Saying so lets the compiler use 16-byte loads.
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["layer"])
def write_kernel(
    key,
    key_stride,
    value,
    value_stride,
    slots,
    addresses,
    layer,
    paths,
    positions,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
):
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    slot = tl.load(slots + row)
    if slot >= 0:
        if kv_head == 0:
            tl.store(_pointer(paths, row, tl.int32) + tl.load(positions + row), slot.to(tl.int32))
        target = slot * KV_HEADS + kv_head

        keys = _pointer(addresses, 2 * layer, key.dtype.element_ty)
        key_dims = tl.arange(0, PADDED_KEY_SIZE)
        is_key = key_dims < KEY_SIZE
        new_key = tl.load(key + row * key_stride + kv_head * KEY_SIZE + key_dims, mask=is_key)
        tl.store(keys + target * KEY_SIZE + key_dims, new_key, mask=is_key)

        values = _pointer(addresses, 2 * layer + 1, value.dtype.element_ty)
        value_dims = tl.arange(0, PADDED_VALUE_SIZE)
        is_value = value_dims < VALUE_SIZE
        source = value + row * value_stride + kv_head * VALUE_SIZE
        new_value = tl.load(source + value_dims, mask=is_value)
        tl.store(values + target * VALUE_SIZE + value_dims, new_value, mask=is_value)


@triton.jit(do_not_specialize=["layer"])
def attention_kernel(
    query,
    sinks,
    output,
    log_sums,
    addresses,
    layer,
    paths,
    positions,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    # Neighbouring rows run together, so a group's shared prompt tends to be in the L2 cache.
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    keys = _pointer(addresses, 2 * layer, query.dtype.element_ty)
    values = _pointer(addresses, 2 * layer + 1, query.dtype.element_ty)
    slots_of_row = _pointer(paths, row, tl.int32)

    length = tl.load(positions + row).to(tl.int32) + 1
    visible = length
    if WINDOW > 0:
        visible = tl.minimum(length, WINDOW)
    keys_per_split = tl.cdiv(visible, SPLITS * BLOCK) * BLOCK
    start = length - visible + split * keys_per_split
    stop = tl.minimum(start + keys_per_split, length)

    # The query heads that share this KV head form the rows of one matmul.
    members = tl.arange(0, PADDED_GROUP)
    is_head = members < GROUP
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    key_dims = tl.arange(0, PADDED_KEY_SIZE)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    query_mask = is_head[:, None] & (key_dims < KEY_SIZE)
    q = tl.load(query + heads[:, None] * KEY_SIZE + key_dims, mask=query_mask, other=0.0)

    running_max = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    running_sum = tl.zeros([PADDED_GROUP], tl.float32)
    if sinks is not None:  # noqa: SIM102
        # A sink is a key without a value, which the first split counts.
        if split == 0:
            sink = tl.load(sinks + kv_head * GROUP + members, mask=is_head, other=0.0)
            running_max = sink.to(tl.float32)
            running_sum += 1.0
    weighted_values = tl.zeros([PADDED_GROUP, PADDED_VALUE_SIZE], tl.float32)
    for block_start in range(start, stop, BLOCK):
        key_positions = block_start + tl.arange(0, BLOCK)
        in_range = key_positions < stop
        slots = tl.load(slots_of_row + key_positions, mask=in_range, other=0)
        # A layer of a large cache has more than 2**31 elements.
        entries = (slots.to(tl.int64) * KV_HEADS + kv_head)[:, None]
        key_mask = in_range[:, None] & (key_dims < KEY_SIZE)
        value_mask = in_range[:, None] & (value_dims < VALUE_SIZE)
        k = tl.load(keys + entries * KEY_SIZE + key_dims, mask=key_mask, other=0.0)
        v = tl.load(values + entries * VALUE_SIZE + value_dims, mask=value_mask, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            # This is tanh, which Triton offers only through a vendor's library.
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(in_range[None, :], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, axis=1))
        rescale = tl.exp(running_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        running_sum = running_sum * rescale + tl.sum(weights, axis=1)
        block_values = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        weighted_values = weighted_values * rescale[:, None] + block_values
        running_max = new_max

    # A split with keys has a sum of at least 1. One without gives zeros, and a log-sum of -inf.
    running_sum = tl.maximum(running_sum, 1.0)
    results = heads * SPLITS + split
    tl.store(
        output + results[:, None] * VALUE_SIZE + value_dims,
        (weighted_values / running_sum[:, None]).to(output.dtype.element_ty),
        mask=is_head[:, None] & (value_dims < VALUE_SIZE),
    )
    if SPLITS > 1:
        tl.store(log_sums + results, running_max + tl.log(running_sum), mask=is_head)


@triton.jit
def merge_kernel(
    partial_outputs,
    log_sums,
    output,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    head = tl.program_id(0)
    results = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, PADDED_VALUE_SIZE)
    log_sum = tl.load(log_sums + results)
    weights = tl.exp(log_sum - tl.max(log_sum, axis=0))
    parts = tl.load(
        partial_outputs + results[:, None] * VALUE_SIZE + dims[None, :],
        mask=dims[None, :] < VALUE_SIZE,
        other=0.0,
    )
    merged = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(
        output + head * VALUE_SIZE + dims,
        merged.to(output.dtype.element_ty),
        mask=dims < VALUE_SIZE,
    )
