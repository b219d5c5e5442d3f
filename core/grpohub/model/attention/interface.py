"""Plugging this package's attention into transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from grpohub.model.recurrent.interface import Recurrence, StateSpec, state_size

IMPLEMENTATION = "grpohub_tree"
_UNSUPPORTED = ("position_bias", "alibi", "indices")


class AttentionSpec(NamedTuple):
    """The shape and the options of one attention layer."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    scale: float
    window: int | None = None
    """A query sees this many keys, its own included. None is no limit."""
    softcap: float | None = None
    has_sinks: bool = False
    """Whether each head adds a learned logit to the denominator of its softmax."""

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_size + self.value_size) * self.dtype.itemsize


Attend = Callable[[int, AttentionSpec, Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From a layer's index, its spec, the new tokens' queries, keys and values, and its sinks, to its
output. The sinks are [heads], and the other tensors are [tokens, heads or KV heads, head size].
"""


@dataclass
class TreePass:
    """The input of one forward pass: tokens packed into one row, and how its layers mix them.

    As they run, the layers say here what they cache.
    """

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [3, tokens] for multimodal rotary positions
    attend: Attend
    recurrence: Recurrence | None
    """None suits only a model without recurrent layers."""
    specs: list[AttentionSpec] = field(default_factory=list)
    """One for each attention layer that has run."""
    state_specs: list[StateSpec] = field(default_factory=list)
    """One for each convolution and each delta rule that has run."""
    state_size: int = 0

    def add_state(self, spec: StateSpec) -> int:
        """Note a layer's state, and return its offset in the state of a sequence."""
        offset = self.state_size
        self.state_specs.append(spec)
        self.state_size += state_size([spec])
        return offset


running_pass: ContextVar[TreePass | None] = ContextVar("running_pass", default=None)
"""The pass that this thread is in. Many models would not hand an argument down to their layers."""


@contextmanager
def running(config: Any, tree_pass: TreePass) -> Iterator[None]:
    """Make the layers of the model with this config run on the pass."""
    previous = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    token = running_pass.set(tree_pass)
    try:
        yield
    finally:
        running_pass.reset(token)
        config._attn_implementation = previous


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, KV heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(others.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention has a mask or a bias of its own")
    # Under autocast, rotary embeddings leave queries and keys in a wider dtype than values.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    spec = AttentionSpec(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        key_size=key.shape[2],
        value_size=value.shape[2],
        dtype=value.dtype,
        scale=query.shape[2] ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
        has_sinks=s_aux is not None,
    )
    tree_pass = running_pass.get()
    assert tree_pass is not None
    layer = len(tree_pass.specs)
    tree_pass.specs.append(spec)
    return tree_pass.attend(layer, spec, query, key, value, s_aux)[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
