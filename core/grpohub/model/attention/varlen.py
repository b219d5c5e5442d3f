"""Attention along a prefix tree as variable-length attention, with no mask over the tree.

Each chain is one sequence: its new tokens are the queries, and its whole path gives the keys.
A causal mask that is aligned to the last key is then exactly the tree's mask.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.scores import heads_first, masked_attention
from grpohub.model.device import upload
from grpohub.model.tree import Chain

MAX_KEYS_PER_CALL = 2**18
"""A call copies a shared prefix once for each chain. This bounds the memory of those copies."""
MAX_SAVED_KEYS_PER_QUERY = 8
"""Past this ratio, the backward pass makes those copies again so that none is kept for it."""
QUERY_BLOCK = 256

# torch 2.11 accepts fewer KV heads than query heads as they come, and later versions need a flag.
_GQA: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _GQA["enable_gqa"] = True


class SequenceBounds(NamedTuple):
    """The index arguments of FlashAttention's variable-length call, in its order."""

    cu_seqlens_q: Tensor  # int32 [sequences + 1]
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


VarlenKernel = Callable[
    [AttentionSpec, Tensor, Tensor, Tensor, SequenceBounds, Tensor | None], Tensor
]
"""From the spec, the queries, keys and values, their bounds and the sinks, to the output."""


class _Call(NamedTuple):
    queries: int
    nodes: Tensor  # the chains' paths, end to end
    bounds: SequenceBounds


class VarlenAttention:
    """The attention of one forward pass over these chains."""

    def __init__(self, chains: Sequence[Chain], device: torch.device, kernel: VarlenKernel) -> None:
        self._kernel = kernel
        self._calls = [_index_tensors(part, device) for part in _split_by_keys(chains)]
        keys = sum(len(chain.path) for chain in chains)
        queries = sum(len(chain.tokens) for chain in chains)
        self._recompute = keys > MAX_SAVED_KEYS_PER_QUERY * queries

    def __call__(
        self,
        spec: AttentionSpec,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`query` has the chains' new tokens in order, and `keys` and `values` have every node."""
        attend = _recomputed(self._attend) if self._recompute else self._attend
        if len(self._calls) == 1:
            return attend(self._calls[0], spec, query, keys, values, sinks)
        parts = query.split([call.queries for call in self._calls])
        pairs = zip(self._calls, parts, strict=True)
        return torch.cat([attend(call, spec, part, keys, values, sinks) for call, part in pairs])

    def _attend(
        self,
        call: _Call,
        spec: AttentionSpec,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        key = keys.index_select(0, call.nodes)
        value = values.index_select(0, call.nodes)
        return self._kernel(spec, query, key, value, call.bounds, sinks)


def flash_varlen(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: SequenceBounds,
    sinks: Tensor | None = None,
) -> Tensor:
    """torch's variable-length FlashAttention, which needs CUDA and a 16-bit dtype."""
    if spec.softcap is not None:
        raise NotImplementedError("it cannot soft-cap attention scores")
    query = query.contiguous()
    if sinks is not None:
        return _FlashWithSinks.apply(query, key, value, sinks, spec, bounds)
    output: Any = varlen_attn(
        query, key, value, *bounds, scale=spec.scale, window_size=_window(spec), **_GQA
    )
    return output


def _window(spec: AttentionSpec) -> tuple[int, int]:
    """The keys that a query sees before and after its own. -1 is no limit."""
    return -1 if spec.window is None else spec.window - 1, 0


class _FlashWithSinks(torch.autograd.Function):
    """A sink adds a term to the softmax's denominator, which only scales the output down.

    FlashAttention's backward pass knows the softmax by its output and its log-sum-exp. Given
    those that include the sink, it computes the exact gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        spec: AttentionSpec,
        bounds: SequenceBounds,
    ) -> Tensor:
        aux = AuxRequest(lse=True)
        output, log_sum = varlen_attn(
            query,
            key,
            value,
            *bounds,
            return_aux=aux,
            scale=spec.scale,
            window_size=_window(spec),
            **_GQA,
        )
        with_sinks = torch.logaddexp(log_sum, sinks[:, None].to(log_sum.dtype))  # [heads, tokens]
        output = output.mul_((log_sum - with_sinks).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, with_sinks, sinks)
        ctx.spec = spec
        ctx.bounds = bounds
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *tensors, output, log_sum, sinks = ctx.saved_tensors
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            gradient.contiguous(),
            *tensors,
            output,
            log_sum,
            *ctx.bounds,
            is_causal=ctx.spec.window is None,
            rng_state=output.new_zeros(2, dtype=torch.uint64),
            scale=ctx.spec.scale,
            window_size=_window(ctx.spec),
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks[:, None] - log_sum).exp()
            grad_sinks = -(sink_weights * (gradient.to(log_sum.dtype) * output).sum(-1).T).sum(-1)
        return *gradients, grad_sinks, None, None


def plain_varlen(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: SequenceBounds,
    sinks: Tensor | None = None,
) -> Tensor:
    """The same result on any device and in any dtype, one sequence at a time."""
    query_lengths = bounds.cu_seqlens_q.diff().tolist()
    key_lengths = bounds.cu_seqlens_k.diff().tolist()
    sequences = zip(
        query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True
    )
    return torch.cat([_attend_sequence(spec, q, k, v, sinks) for q, k, v in sequences])


def _attend_sequence(
    spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    prefix = len(key) - len(query)
    has_options = spec.window or spec.softcap or spec.has_sinks or spec.key_size != spec.value_size
    if not has_options and prefix <= len(query):
        # A few wasted queries for the prefix buy torch's causal kernel, which needs no mask.
        padded = pad(query, (0, 0, 0, 0, prefix, 0))
        q, k, v = heads_first(spec, padded, key, value)
        output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=spec.scale)
        return output[0, :, prefix:].transpose(0, 1)
    attend = _recomputed(_attend_block)
    outputs = []
    end = prefix
    for block in query.split(QUERY_BLOCK):
        start = 0 if spec.window is None else max(0, end - spec.window + 1)
        end += len(block)
        outputs.append(attend(spec, block, key[start:end], value[start:end], sinks))
    return torch.cat(outputs)


def _attend_block(
    spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    positions = torch.arange(len(key), device=key.device)
    distance = positions[-len(query) :, None] - positions
    hidden = (distance < 0) | (distance >= (spec.window or len(key)))
    mask = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
    q, k, v = heads_first(spec, query, key, value)
    output = masked_attention(spec, q, k, v, mask, None if sinks is None else sinks[:, None, None])
    return output[0].transpose(0, 1)


def _recomputed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function with activation checkpointing, if gradients are on."""
    if not torch.is_grad_enabled():
        return function
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def _split_by_keys(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    part: list[Chain] = []
    keys = 0
    for chain in chains:
        if part and keys + len(chain.path) > MAX_KEYS_PER_CALL:
            yield part
            part = []
            keys = 0
        part.append(chain)
        keys += len(chain.path)
    yield part


def _index_tensors(chains: Sequence[Chain], device: torch.device) -> _Call:
    query_lengths = [len(chain.tokens) for chain in chains]
    key_lengths = [len(chain.path) for chain in chains]
    bounds = SequenceBounds(
        cu_seqlens_q=upload(np.cumsum([0, *query_lengths], dtype=np.int32), device),
        cu_seqlens_k=upload(np.cumsum([0, *key_lengths], dtype=np.int32), device),
        max_seqlen_q=max(query_lengths),
        max_seqlen_k=max(key_lengths),
    )
    nodes = upload(np.concatenate([chain.path for chain in chains]), device)
    return _Call(sum(query_lengths), nodes, bounds)
