"""Rotary embeddings in Triton, forward and backward, for the queries and keys in one launch."""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.triton_launching import on_device_of, strided

HEADS_PER_PROGRAM = 8


def rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, half: int
) -> tuple[Tensor, Tensor]:
    """Rotate each of a head's first `half` features with the one `half` further on.

    `query` and `key` are [rows, heads, tokens, head size]. `cos` and `sin` are [rows or 1, tokens,
    half or twice that].
    """
    return _Rotary.apply(query, key, cos.contiguous(), sin.contiguous(), half)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, half: int) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.half = half
        return _launch(query, key, cos, sin, half, backward=False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        grad_query, grad_key = gradients
        cos, sin = ctx.saved_tensors
        return *_launch(grad_query, grad_key, cos, sin, ctx.half, backward=True), None, None, None


def _launch(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, half: int, backward: bool
) -> tuple[Tensor, Tensor]:
    rows, heads, tokens, size = query.shape
    kv_heads = key.shape[1]
    # Attention takes each token's heads side by side.
    new_query = query.new_empty(rows, tokens, heads, size).transpose(1, 2)
    new_key = key.new_empty(rows, tokens, kv_heads, size).transpose(1, 2)
    with on_device_of(query):
        rotary_kernel[rows * tokens, triton.cdiv(heads, HEADS_PER_PROGRAM)](
            *strided(query, outer=3),
            *strided(key, outer=3),
            new_query,
            new_key,
            cos,
            sin,
            tokens,
            len(cos) * tokens,
            HEADS=heads,
            KV_HEADS=kv_heads,
            SIZE=size,
            HALF=half,
            ANGLES=cos.shape[-1],
            PADDED_HALF=triton.next_power_of_2(half),
            PADDED_SIZE=triton.next_power_of_2(size),
            BLOCK=HEADS_PER_PROGRAM,
            BACKWARD=backward,
        )
    return new_query, new_key


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotary_kernel(
    query,
    query_row_stride,
    query_head_stride,
    query_token_stride,
    key,
    key_row_stride,
    key_head_stride,
    key_token_stride,
    new_query,
    new_key,
    cos,
    sin,
    tokens,
    positions,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = index // tokens
    token = index % tokens
    heads = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    first = index % positions * ANGLES + dims
    second = first + (ANGLES - HALF)
    cos_1 = tl.load(cos + first, mask=dims < HALF, other=0.0).to(tl.float32)
    cos_2 = tl.load(cos + second, mask=dims < HALF, other=0.0).to(tl.float32)
    sin_1 = tl.load(sin + first, mask=dims < HALF, other=0.0).to(tl.float32)
    sin_2 = tl.load(sin + second, mask=dims < HALF, other=0.0).to(tl.float32)
    # The backward pass multiplies by the transposed matrix.
    matrix = (cos_1, sin_2, -sin_1, cos_2) if BACKWARD else (cos_1, -sin_1, sin_2, cos_2)

    source = query + row * query_row_stride + token * query_token_stride + heads * query_head_stride
    target = new_query + (index * HEADS + heads) * SIZE
    _rotate(source, target, heads < HEADS, dims, matrix, SIZE, HALF, PADDED_SIZE)
    source = key + row * key_row_stride + token * key_token_stride + heads * key_head_stride
    target = new_key + (index * KV_HEADS + heads) * SIZE
    _rotate(source, target, heads < KV_HEADS, dims, matrix, SIZE, HALF, PADDED_SIZE)


@triton.jit
def _rotate(
    source,
    target,
    is_head,
    dims,
    matrix,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
):
    mask = is_head & (dims < HALF)
    first = tl.load(source + dims, mask=mask, other=0.0).to(tl.float32)
    second = tl.load(source + HALF + dims, mask=mask, other=0.0).to(tl.float32)
    dtype = target.dtype.element_ty
    tl.store(target + dims, (matrix[0] * first + matrix[1] * second).to(dtype), mask=mask)
    tl.store(target + HALF + dims, (matrix[2] * first + matrix[3] * second).to(dtype), mask=mask)
    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, PADDED_SIZE)[None, :]
        is_rest = is_head & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, mask=is_rest), mask=is_rest)
