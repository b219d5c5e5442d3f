"""The ways to run a model: on plain batches or a tree, with its output head apart."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpohub.model.attention.chains import chain_pass
from grpohub.model.attention.interface import AttentionSpec, TreePass, running
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.device import Placement
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.recurrent.chains import CachedStates, ChainRecurrence
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.recurrent.interface import StateSpec, state_size
from grpohub.model.tree import Chain


@dataclass(frozen=True)
class Network:
    """A transformers causal model, and the shortcuts that `probe` found to be exact for it."""

    model: Any
    placement: Placement
    body_output: type | None = None
    """What the model's body returns, if the head can run apart from it."""
    no_tree: str | None = "it has not been probed"
    """Why this model cannot run on a prefix tree, or None if it can."""
    attention_specs: tuple[AttentionSpec, ...] = ()
    """One for each attention layer, if the model can run on a prefix tree."""
    state_specs: tuple[StateSpec, ...] = ()
    """What its recurrent layers keep of a sequence, if the model can run on a prefix tree."""
    plain_head: bool = False
    """Whether the logits are just the states times the output embeddings."""
    kernels: Kernels = field(default_factory=Kernels)
    """The fast kernels that passed their probes."""

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(spec.bytes_per_token for spec in self.attention_specs)

    @cached_property
    def state_size(self) -> int:
        """The number of float32 elements in the recurrent state of one sequence."""
        return state_size(self.state_specs)

    @cached_property
    def forward_arguments(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    @cached_property
    def head_trains(self) -> bool:
        """Whether `logits` uses any trainable weight."""
        body = f"{self.model.base_model_prefix}."
        named = self.model.named_parameters(remove_duplicate=False)
        outside = (p for name, p in named if not name.startswith(body))
        return self.body_output is not None and any(p.requires_grad for p in outside)

    def call(self, ids: Tensor, **arguments: Any) -> Any:
        """The model's own forward pass. A plugin model need not take the optional arguments."""
        optional = {"use_cache", "logits_to_keep"} - self.forward_arguments
        arguments = {name: value for name, value in arguments.items() if name not in optional}
        with self.placement.autocast():
            return self.model(input_ids=ids, **arguments)

    def states(self, ids: Tensor) -> Tensor:
        """The input of `logits`, [rows, tokens, hidden size], for right-padded [rows, tokens]."""
        if self.body_output is None:
            return self.call(ids, use_cache=False).logits
        with self.placement.autocast():
            return self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state

    def chain_states(
        self,
        chains: Sequence[Chain],
        cache: KVCache | None = None,
        recurrent_states: CachedStates | None = None,
    ) -> Tensor:
        """The hidden states of the chains' new tokens: [tokens, hidden size]."""
        device = self.placement.device
        recurrence = None
        if self.state_specs:
            delta_rule = self.kernels.delta_rule or plain_delta_rule
            recurrence = ChainRecurrence(chains, device, delta_rule, recurrent_states)
        attention = self.kernels.varlen_attention
        return self.tree_states(chain_pass(chains, device, recurrence, attention, cache))

    def tree_states(self, tree_pass: TreePass) -> Tensor:
        """The hidden states of the pass's tokens: [tokens, hidden size]."""
        config = self.model.config.get_text_config()
        with running(config, tree_pass), self.placement.autocast():
            output = self.model.base_model(
                input_ids=tree_pass.ids[None],
                position_ids=tree_pass.positions[None],
                use_cache=False,
            )
        return output.last_hidden_state.squeeze(0)

    def logits(self, states: Tensor) -> Tensor:
        """The float32 logits [positions, vocabulary] of `states` [positions, hidden size].

        Models scale or cap logits in their own `forward`, which calling `lm_head` would skip. So
        that `forward` runs, with a body that only returns the states.
        """
        if self.body_output is None:
            return states.float()
        body = self.model.base_model
        output = self.body_output(last_hidden_state=states[None])
        body.forward = lambda *args, **kwargs: output
        try:
            ids = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
            return self.call(ids).logits.squeeze(0).float()
        finally:
            del body.forward
