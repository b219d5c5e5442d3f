"""Masked attention, with the options that torch's fused operator lacks."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from grpohub.model.attention.interface import AttentionSpec


def masked_attention(
    spec: AttentionSpec,
    query: Tensor,  # [batch, heads, queries, head size]
    key: Tensor,
    value: Tensor,
    mask: Tensor,  # additive
    sinks: Tensor | None,  # [heads, queries or 1, 1]
) -> Tensor:
    if spec.softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=spec.scale)
    scores = query @ key.mT * spec.scale
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return weights[..., : key.shape[-2]].to(value.dtype) @ value


def heads_first(spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each as [1, heads, tokens, head size], with the KV heads repeated."""
    repeats = spec.heads // spec.kv_heads
    tensors = (query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))
    return [tensor.transpose(0, 1)[None] for tensor in tensors]
