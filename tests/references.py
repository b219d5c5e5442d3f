"""Attention and the delta rule from their definitions, to compare the fast paths with."""

import torch


def attention_in_float64(spec, query, key, value, sinks=None):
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
    weights = scores.masked_fill(~visible, -torch.inf).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def delta_rule_in_float64(query, key, value, log_decay, beta):
    """One sequence, token by token. All are [tokens, heads, ...]."""
    group = value.shape[1] // key.shape[1]
    query, key = (x.double().repeat_interleave(group, 1) for x in (query, key))
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state = key.new_zeros(*key.shape[1:], value.shape[-1])
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay.double(), beta, strict=True):
        state = state * g.exp()[:, None, None]
        error = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("hk,hv->hkv", k, b[:, None] * error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / len(q[0]) ** 0.5)
    return torch.stack(outputs)


def _scores_by_sequence(query, key, cu_q, cu_k, max_q, max_k, causal, options):
    """Each sequence's queries, keys and scores. A window is aligned to the last key."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[0], cu_q[-1], cu_k[0], cu_k[-1]) == (0, len(query), 0, len(key))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    left = options["window_size_left"]
    right = 0 if causal else options["window_size_right"]
    for n in range(len(cu_q) - 1):
        queries = slice(cu_q[n], cu_q[n + 1])
        keys = slice(cu_k[n], cu_k[n + 1])
        q, k = query[queries], key[keys]
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        hidden = ((right >= 0) & (ahead > right)) | ((left >= 0) & (ahead < -left))
        scores = torch.einsum("qhd,khd->hqk", q, k) * options["scale"]
        yield queries, keys, scores.masked_fill(hidden, -torch.inf)


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    group = query.shape[1] // key.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (key, value))
    output = torch.empty_like(query)
    log_sum = torch.empty(
        query.shape[1], len(query), dtype=torch.promote_types(query.dtype, torch.float32)
    )
    bounds = (cu_q, cu_k, max_q, max_k)
    for queries, keys, scores in _scores_by_sequence(query.double(), k, *bounds, causal, options):
        output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        log_sum[:, queries] = scores.logsumexp(-1)
    return output, log_sum, torch.empty(0), torch.empty(0), torch.empty(0)


def _flash_backward(gradient, query, key, value, output, log_sum, *arguments, **options):
    """Algorithm 2 of FlashAttention-2, which takes the softmax from `output` and `log_sum`."""
    *bounds, _, causal, _, _ = arguments
    assert log_sum.is_contiguous()
    group = query.shape[1] // key.shape[1]
    q, gradient = query.double(), gradient.double()
    k, v = (x.double().repeat_interleave(group, 1) for x in (key, value))
    grad_q, grad_k, grad_v = (torch.zeros_like(x) for x in (q, k, v))
    for queries, keys, scores in _scores_by_sequence(q, k, *bounds, causal, options):
        p = (scores - log_sum[:, queries, None]).exp()
        grad_v[keys] = torch.einsum("hqk,qhd->khd", p, gradient[queries])
        grad_p = torch.einsum("qhd,khd->hqk", gradient[queries], v[keys])
        along = (gradient[queries] * output[queries]).sum(-1).T[..., None]
        grad_scores = p * (grad_p - along) * options["scale"]
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries])
    grad_k, grad_v = (x.unflatten(1, (-1, group)).sum(2) for x in (grad_k, grad_v))
    return tuple(x.to(query.dtype) for x in (grad_q, grad_k, grad_v))


# FlashAttention has kernels only for CUDA. With these, torch's own `varlen_attn` runs on a CPU.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", _flash_forward, "CPU")
_library.impl("_flash_attention_backward", _flash_backward, "CPU")
