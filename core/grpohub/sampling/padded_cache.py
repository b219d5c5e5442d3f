"""Batching sequences of different lengths in a model's own transformers cache.

This is for models that cannot run on a prefix tree, such as those with linear-attention layers.
Keys and values are padded on the left and masked. No padding is ever fed to the model, because it
would change a recurrent state.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from grpohub.policy.kernels.probes import require_close
from grpohub.policy.network import Network
from grpohub.policy.probe import LOGITS_TOLERANCE

_ATTENTION_FIELDS = ("keys", "values")
_RECURRENT_FIELDS = ("conv_states", "recurrent_states")


class _Place(NamedTuple):
    """Where a transformers cache holds one tensor."""

    field: str
    holder: dict[Any, Any]
    key: Any


@dataclass(frozen=True)
class CacheState:
    """What a model has cached of a batch of sequences."""

    lengths: list[int]
    attention: list[Tensor]
    """Keys and values [batch, heads, tokens, head size]. A sliding window keeps fewer tokens."""
    recurrent: list[Tensor]
    """States [batch, ...] whose size does not depend on the length."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.attention, *self.recurrent))

    def select(self, rows: Sequence[int]) -> "CacheState":
        """A copy of these rows, without the padding that only the other rows needed."""
        lengths = [self.lengths[row] for row in rows]
        index = torch.tensor(rows, device=(self.attention or self.recurrent)[0].device)
        return CacheState(
            lengths=lengths,
            attention=[x[:, :, -max(lengths) :].index_select(0, index) for x in self.attention],
            recurrent=[x.index_select(0, index) for x in self.recurrent],
        )

    @staticmethod
    def concat(states: Sequence["CacheState"]) -> "CacheState":
        """A copy of all their rows in one batch."""
        attention = zip(*(state.attention for state in states), strict=True)
        recurrent = zip(*(state.recurrent for state in states), strict=True)
        return CacheState(
            lengths=[length for state in states for length in state.lengths],
            attention=[_concat_left_padded(tensors) for tensors in attention],
            recurrent=[torch.cat(tensors) for tensors in recurrent],
        )


class PaddedModel:
    """Runs a model from and to a `CacheState`. Raises if that does not give the plain logits."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._device = network.placement.device
        output = network.call(
            torch.ones(1, 2, dtype=torch.long, device=self._device), use_cache=True
        )
        # Models name their cache in several ways, but take it back under the name they gave it.
        self._cache_name = next((k for k, v in vars(output).items() if isinstance(v, Cache)), "")
        if not self._cache_name:
            raise NotImplementedError("the model returns no cache")
        self._cache = getattr(output, self._cache_name)
        """One cache object serves every call. Its tensors are swapped in and out."""
        self._attention_places = list(_places(self._cache, _ATTENTION_FIELDS))
        self._recurrent_places = list(_places(self._cache, _RECURRENT_FIELDS))
        state = _read(self._cache, [2])
        self._bytes_per_token = sum(tensor[:, :, 0].nbytes for tensor in state.attention)
        self._bytes_per_sequence = sum(tensor.nbytes for tensor in state.recurrent)
        self._probe()

    def sequence_bytes(self, length: int) -> int:
        return self._bytes_per_sequence + length * self._bytes_per_token

    def extend(
        self, state: CacheState | None, ids: Sequence[Sequence[int]]
    ) -> tuple[Tensor, CacheState]:
        """Feed each row equally many tokens. Returns the last float32 logits and the new state.

        The given state's tensors may be overwritten.
        """
        inputs = torch.tensor(ids, device=self._device)
        count = inputs.shape[1]
        call = functools.partial(self._network.call, inputs, use_cache=True, logits_to_keep=1)
        if state is None:
            output = call()
            new_state = _read(getattr(output, self._cache_name), [count] * len(ids))
            return output.logits[:, -1].float(), new_state
        try:
            self._swap_in(state)
            output = call(
                **{self._cache_name: self._cache}, **self._padding_arguments(state, count)
            )
            new_state = _read(self._cache, [length + count for length in state.lengths])
        finally:
            for place in (*self._attention_places, *self._recurrent_places):
                place.holder[place.key] = None
        return output.logits[:, -1].float(), new_state

    def _swap_in(self, state: CacheState) -> None:
        places = (*self._attention_places, *self._recurrent_places)
        for place, tensor in zip(places, (*state.attention, *state.recurrent), strict=True):
            place.holder[place.key] = tensor
        for layer in self._cache.layers:
            # A sliding-window layer counts its tokens, because it does not keep them all.
            if isinstance(getattr(layer, "cumulative_length", None), int):
                layer.cumulative_length = max(state.lengths)

    def _padding_arguments(self, state: CacheState, count: int) -> dict[str, Tensor]:
        padded_length = max(state.lengths)
        lengths = torch.tensor(state.lengths, device=self._device)[:, None]
        positions = torch.arange(padded_length + count, device=self._device) - (
            padded_length - lengths
        )
        arguments = {}
        if state.attention:
            arguments["attention_mask"] = (positions >= 0).long()
        if "position_ids" in self._network.forward_arguments:
            arguments["position_ids"] = positions[:, padded_length:]
        return arguments

    def _probe(self) -> None:
        """Join rows of different lengths, decode, drop a row, and go on with several tokens."""
        sequences = [list(range(1, 1 + length)) for length in (7, 19, 12)]
        prefilled = [self.extend(None, [ids[:-5]])[1] for ids in sequences]
        decoded, state = self.extend(
            CacheState.concat(prefilled), [ids[-5:-4] for ids in sequences]
        )
        next_ids = [sequences[2][-4:], sequences[0][-4:]]
        continued, _ = self.extend(state.select([2, 0]), next_ids)
        plain = [
            self._network.call(torch.tensor([ids], device=self._device), use_cache=False).logits[0]
            for ids in sequences
        ]
        tolerance = LOGITS_TOLERANCE[self._network.placement.dtype]
        require_close(decoded, torch.stack([logits[-5] for logits in plain]), tolerance)
        require_close(continued, torch.stack([plain[2][-1], plain[0][-1]]), tolerance)
        # A layer that starts anew on several tokens could stay within bfloat16's tolerance.
        for field in _RECURRENT_FIELDS:
            erased = state.select([2, 0])
            pairs = zip(self._recurrent_places, erased.recurrent, strict=True)
            if tensors := [tensor for place, tensor in pairs if place.field == field]:
                for tensor in tensors:
                    tensor.zero_()
                if torch.equal(self.extend(erased, next_ids)[0], continued):
                    raise NotImplementedError(
                        f"it ignores its {field} when it is fed several tokens"
                    )


def _places(cache: Any, fields: Sequence[str]) -> Iterator[_Place]:
    for layer in cache.layers:
        for field in fields:
            value = vars(layer).get(field)
            if isinstance(value, Tensor):
                yield _Place(field, vars(layer), field)
            elif isinstance(value, dict):
                yield from (_Place(field, value, key) for key in value if value[key] is not None)


def _read(cache: Any, lengths: list[int]) -> CacheState:
    return CacheState(
        lengths=lengths,
        attention=[place.holder[place.key] for place in _places(cache, _ATTENTION_FIELDS)],
        recurrent=[place.holder[place.key] for place in _places(cache, _RECURRENT_FIELDS)],
    )


def _concat_left_padded(tensors: Sequence[Tensor]) -> Tensor:
    padded_length = max(tensor.shape[2] for tensor in tensors)
    padded = [
        x if x.shape[2] == padded_length else pad(x, (0, 0, padded_length - x.shape[2], 0))
        for x in tensors
    ]
    return torch.cat(padded)
