"""Attention written out from its definition, to compare the fast paths with."""

import torch


def attention_in_float64(spec, query, key, value):
    """The queries are the sequence's last tokens. All are [tokens, heads, head size]."""
    group = spec.heads // spec.kv_heads
    key, value = (x.double().repeat_interleave(group, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
    visible = visible.tril(len(key) - len(query))
    if spec.window:
        visible = visible.triu(len(key) - len(query) - spec.window + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def varlen_attn(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, **options):
    """torch's `varlen_attn` as FlashAttention defines it: the window is aligned to the last key."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[0], cu_q[-1], cu_k[0], cu_k[-1]) == (0, len(query), 0, len(key))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    left, right = window_size
    group = query.shape[1] // key.shape[1]
    outputs = []
    for n in range(len(cu_q) - 1):
        q = query[cu_q[n] : cu_q[n + 1]].double()
        k, v = (x[cu_k[n] : cu_k[n + 1]].double().repeat_interleave(group, 1) for x in (key, value))
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        hidden = ((right >= 0) & (ahead > right)) | ((left >= 0) & (ahead < -left))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs).to(query.dtype)
