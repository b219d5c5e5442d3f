"""The gated delta rule (arXiv 2412.06464) over sequences that lie end to end.

For each token, the state decays, learns `beta` of its error on the key, and answers the query:
    S = exp(log_decay) S;  S = S + beta k (v - S'k)';  output = S'q
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpohub.model.device import upload
from grpohub.model.recurrent.interface import DeltaRuleInputs
from grpohub.model.tree import Ints

CHUNK = 64
NORM_EPS = 1e-6
MIN_LOG_DECAY = -40.0
"""A smaller decay is as good as zero, and a CPU is many times slower on numbers near underflow."""


class _Bucket(NamedTuple):
    """Sequences of like length, padded to whole chunks."""

    sequences: Tensor
    tokens: Tensor  # [sequences, chunks, chunk size]
    is_real: Tensor


class _Padding(NamedTuple):
    buckets: list[_Bucket]
    token_places: Tensor
    """Where each token lies among those of all buckets."""
    sequence_places: Tensor


class Lengths:
    """The lengths of the sequences, and the index tensors that all layers share."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self.lengths = lengths
        self._device = device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return upload(np.cumsum([0, *self.lengths]), self._device)

    @cached_property
    def chunk_indices(self) -> Tensor:
        """[chunks, 2]: each chunk's sequence, and its number in that sequence."""
        counts = (self.lengths + CHUNK - 1) // CHUNK
        sequences = np.arange(len(counts)).repeat(counts)
        numbers = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
        return upload(np.stack([sequences, numbers], 1), self._device)

    @cached_property
    def padding(self) -> _Padding:
        starts = self.lengths.cumsum() - self.lengths
        # Within a bucket, padding at most doubles a sequence.
        classes = np.ceil(np.log2(np.maximum(self.lengths, CHUNK / 4)))
        buckets = []
        padded_tokens = []
        for members in (np.flatnonzero(classes == size) for size in np.unique(classes)):
            lengths = self.lengths[members, None, None]
            chunks = math.ceil(lengths.max() / CHUNK)
            chunk_size = math.ceil(lengths.max() / chunks)
            steps = np.arange(chunks * chunk_size).reshape(chunks, chunk_size)
            is_real = steps < lengths
            tokens = starts[members, None, None] + np.minimum(steps, lengths - 1)
            arrays = (members, tokens, is_real)
            buckets.append(_Bucket(*(upload(array, self._device) for array in arrays)))
            padded_tokens.append(np.where(is_real, tokens, self.lengths.sum()).ravel())
        token_places = np.argsort(np.concatenate(padded_tokens))[: self.lengths.sum()]
        sequence_places = np.argsort(np.argsort(classes, kind="stable"))
        places = (upload(array, self._device) for array in (token_places, sequence_places))
        return _Padding(buckets, *places)


DeltaRuleKernel = Callable[[DeltaRuleInputs, Tensor, Lengths], tuple[Tensor, Tensor]]
"""From the inputs and each sequence's float32 initial state, to the output and the final states."""


def fused_delta_rule(
    inputs: DeltaRuleInputs, initial: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's kernels, which need CUDA."""
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"it needs grpohub's extra `gpu` ({error})") from error

    output, final = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=lengths.cu_seqlens,
        # Left to find the chunks by itself, it would wait for the device.
        chunk_indices=lengths.chunk_indices,
        chunk_size=CHUNK,
    )
    return output[0], final


def plain_delta_rule(
    inputs: DeltaRuleInputs, initial: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """The same result on any device, computed in float32."""
    with torch.autocast(initial.device.type, enabled=False):
        prepared = _normalized(inputs)
        if lengths.lengths.max() == 1:
            output, final = _step(prepared, initial)
        else:
            output, final = _in_buckets(prepared, initial, lengths.padding)
    return output.to(inputs.value.dtype), final


def _normalized(inputs: DeltaRuleInputs) -> DeltaRuleInputs:
    """In float32, with a scaled query and a unit key for each value head."""
    query, key, value, log_decay, beta = (tensor.float() for tensor in inputs)
    query, key = (
        x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS) for x in (query, key)
    )
    query = query * query.shape[-1] ** -0.5
    if (repeats := value.shape[1] // key.shape[1]) > 1:
        query, key = (x.repeat_interleave(repeats, 1) for x in (query, key))
    return DeltaRuleInputs(query, key, value, log_decay, beta)


def _step(inputs: DeltaRuleInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta = inputs
    state = state * log_decay.exp()[..., None, None]
    correction = beta[..., None, None] * (value[..., None, :] - key[..., None, :] @ state)
    state = torch.addcmul(state, key[..., None], correction)
    return (query[..., None, :] @ state).squeeze(-2), state


def _in_buckets(
    inputs: DeltaRuleInputs, initial: Tensor, padding: _Padding
) -> tuple[Tensor, Tensor]:
    outputs = []
    finals = []
    for sequences, tokens, is_real in padding.buckets:
        query, key, value, log_decay, beta = (
            x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(2, 3)
            for x in inputs
        )
        # A token that neither decays the state nor teaches it leaves it as it is.
        log_decay, beta = (x * is_real[:, :, None] for x in (log_decay, beta))
        chunks = DeltaRuleInputs(query, key, value, log_decay, beta)
        output, final = _in_chunks(chunks, initial.index_select(0, sequences))
        outputs.append(output.transpose(2, 3).flatten(0, 2))
        finals.append(final)
    return (
        torch.cat(outputs).index_select(0, padding.token_places),
        torch.cat(finals).index_select(0, padding.sequence_places),
    )


def _in_chunks(inputs: DeltaRuleInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs are [sequences, chunks, heads, chunk size, ...]. Only the chunks run in turn.

    Within a chunk, each token's correction depends linearly on the earlier ones, so one triangular
    solve gives them all.
    """
    query, key, value, log_decay, beta = (tensor.contiguous() for tensor in inputs)
    since_start = log_decay.cumsum(-1)[..., None]
    between = (since_start - since_start.mT).clamp(MIN_LOG_DECAY, 0).exp().tril()
    from_start = since_start.clamp(min=MIN_LOG_DECAY).exp()
    weighted_key = key * beta[..., None]
    identity = torch.eye(key.shape[-2], device=key.device)
    inverse = torch.linalg.solve_triangular(
        weighted_key @ key.mT * between, identity, upper=False, unitriangular=True
    )
    by_chunk = (
        inverse @ (value * beta[..., None]),
        inverse @ (weighted_key * from_start),
        query * from_start,
        query @ key.mT * between,
        key.mT * between[..., -1:, :],
        from_start[..., -1:, :],
    )
    outputs = []
    for target, reading, queries, scores, keys, decay in zip(
        *(tensor.unbind(1) for tensor in by_chunk), strict=True
    ):
        corrections = target - reading @ state
        outputs.append(queries @ state + scores @ corrections)
        state = torch.addcmul(keys @ corrections, state, decay)
    return torch.stack(outputs, 1), state
