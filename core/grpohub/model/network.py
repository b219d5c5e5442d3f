"""The ways to run a model: on plain batches or a tree, with its output head apart."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpohub.errors import UsageError
from grpohub.model.attention.chains import chain_pass
from grpohub.model.attention.interface import AttentionSpec, TreePass, running
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.device import Placement, upload
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.multimodal import language_model
from grpohub.model.recurrent.chains import CachedStates, ChainRecurrence
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.recurrent.interface import StateSpec, state_size
from grpohub.model.tree import Chain, Ints
from grpohub.model.vision.encoder import EncodedImage, ImageEncoder
from grpohub.model.vision.inputs import ImageInputs
from grpohub.types.model_input import ImageSpan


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
    image_encoder: ImageEncoder | None = None

    @cached_property
    def language_model(self) -> torch.nn.Module:
        return language_model(self.model)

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

    def encode(self, span: ImageSpan) -> EncodedImage:
        """The tower's result for this picture. It runs only the first time."""
        if self.image_encoder is None:
            raise UsageError("a model that reads only text cannot score a picture.")
        encoded = self.image_encoder.encode(span.image, self.model, self.placement)
        if encoded.tokens != span.end - span.start:
            raise UsageError(
                f"a picture has {span.end - span.start} tokens in its episode, but this model's "
                f"processor gives it {encoded.tokens}."
            )
        return encoded

    def states(self, ids: Tensor, images: Sequence[tuple[ImageSpan, ...]] = ()) -> Tensor:
        """The input of `logits`, [rows, tokens, hidden size], for right-padded [rows, tokens].

        `images` has the pictures of each row.
        """
        row = np.arange(ids.shape[1])
        pictures = self._image_inputs([Chain(row, row, spans) for spans in images])
        arguments = {"use_cache": False} | (pictures.plain_arguments(ids.shape) if pictures else {})
        with self._seeing(pictures):
            if self.body_output is None:
                return self.call(ids, **arguments).logits
            with self.placement.autocast():
                return self.model.base_model(input_ids=ids, **arguments).last_hidden_state

    def chain_states(
        self,
        chains: Sequence[Chain],
        cache: KVCache | None = None,
        recurrent_states: CachedStates | None = None,
        positions: Ints | None = None,
    ) -> Tensor:
        """The hidden states of the chains' new tokens: [tokens, hidden size].

        A decode step knows its rotary `positions`, and so need not give the chains' pictures.
        """
        device = self.placement.device
        recurrence = None
        if self.state_specs:
            delta_rule = self.kernels.delta_rule or plain_delta_rule
            recurrence = ChainRecurrence(chains, device, delta_rule, recurrent_states)
        attention = self.kernels.varlen_attention
        pictures = self._image_inputs(chains)
        blocks = pictures.blocks if pictures else ()
        tree_pass = chain_pass(chains, device, recurrence, attention, cache, blocks)
        if positions is not None:
            tree_pass.positions = upload(positions, device)
        elif pictures and pictures.positions is not None:
            tree_pass.positions = pictures.positions
        with self._seeing(pictures):
            return self.tree_states(tree_pass)

    def tree_states(self, tree_pass: TreePass) -> Tensor:
        """The hidden states of the pass's tokens: [tokens, hidden size]."""
        config = self.model.config.get_text_config()
        with running(config, tree_pass), self.placement.autocast():
            output = self.model.base_model(
                input_ids=tree_pass.ids[None],
                position_ids=tree_pass.positions.unsqueeze(-2),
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

    def _image_inputs(self, chains: Sequence[Chain]) -> ImageInputs | None:
        if not any(chain.images for chain in chains):
            return None
        return ImageInputs(chains, self.encode, self.placement.device)

    def _seeing(self, pictures: ImageInputs | None) -> AbstractContextManager[None]:
        return pictures.given_to(self.model.get_decoder()) if pictures else nullcontext()
