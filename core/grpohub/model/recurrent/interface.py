"""What a recurrent layer caches for a sequence, and what it asks of a forward pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

ALIGNMENT = 16
"""Each layer's part of a state starts at a multiple of this, which allows wide loads."""

State = Tensor
"""All that a model's recurrent layers keep of one sequence, as one flat float32 tensor."""


class ConvSpec(NamedTuple):
    """A causal depthwise convolution. Its state is its last inputs."""

    channels: int
    width: int
    has_bias: bool
    activation: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.width - 1, self.channels


class DeltaRuleSpec(NamedTuple):
    """Linear attention by the gated delta rule. Its state is one matrix for each value head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_size, self.value_size


StateSpec = ConvSpec | DeltaRuleSpec


class DeltaRuleInputs(NamedTuple):
    query: Tensor  # [tokens, key heads, key size], not yet normalized
    key: Tensor
    value: Tensor  # [tokens, value heads, value size]
    log_decay: Tensor  # [tokens, value heads]
    beta: Tensor


class Recurrence(Protocol):
    """How the tokens of one pass continue their sequences. `offset` locates a layer's state."""

    def convolve(
        self, offset: int, spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """`x` and the result are [tokens, channels], and `weight` is [channels, width]."""

    def delta_rule(self, offset: int, spec: DeltaRuleSpec, inputs: DeltaRuleInputs) -> Tensor:
        """The output, [tokens, value heads, value size]."""


def state_size(specs: Sequence[StateSpec]) -> int:
    """The number of elements in the state of these layers."""
    return sum(math.ceil(math.prod(spec.shape) / ALIGNMENT) * ALIGNMENT for spec in specs)


def layer_state(state: State, offset: int, spec: StateSpec) -> Tensor:
    """A view of one layer's part of the state."""
    return state[offset : offset + math.prod(spec.shape)].view(spec.shape)
