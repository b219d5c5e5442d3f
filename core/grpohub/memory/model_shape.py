"""A model's sizes, read from its modules on the meta device."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from grpohub.memory.layer_shape import LayerShape, config_value, linear_features, read_layer
from grpohub.model.forward_globals import forward_global
from grpohub.model.probe import LAYER_TYPES
from grpohub.model.quantization import stored_method
from grpohub.model.recurrent_layers import recurrent_layers


@dataclass(frozen=True)
class Weight:
    """One parameter. Tied weights appear once."""

    name: str
    shape: tuple[int, ...]
    elements: int
    is_linear: bool
    """Whether it is the matrix of a linear layer other than the output head."""
    is_vocabulary: bool
    """Whether it is an embedding table or the output head."""
    is_text: bool
    """Whether text reaches it, which a vision or audio tower's weights it does not."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_experts(self) -> bool:
        """Whether it holds the matrices of all experts of a layer."""
        return len(self.shape) == 3 and "experts" in self.name


@dataclass(frozen=True)
class ModelShape:
    weights: tuple[Weight, ...]
    head: Weight | None
    """The output head under its own name, even if it is tied to the embeddings."""
    layers: tuple[LayerShape, ...]
    hidden_size: int
    vocabulary: int
    context_length: int | None
    has_tree: bool
    """Whether it can run on a prefix tree."""
    keeps_scores: bool
    """Whether torch's plain attention cannot run it, so a score is kept for each pair of tokens."""
    has_sinks: bool
    plain_head: bool
    """Whether its logits are neither scaled nor capped."""
    can_checkpoint: bool
    quantization: str | None
    """The method that the checkpoint is quantized with."""

    @property
    def parameters(self) -> int:
        return sum(weight.elements for weight in self.weights)

    @property
    def head_elements(self) -> int:
        return self.vocabulary * self.hidden_size

    @property
    def is_tied(self) -> bool:
        return self.head is not None and all(w.name != self.head.name for w in self.weights)

    @property
    def cached_per_token(self) -> int:
        """The elements of one token's keys and values in all layers."""
        return sum(layer.attention.keys_and_values for layer in self.layers if layer.attention)

    @property
    def cached_per_sequence(self) -> int:
        """The elements of one sequence's recurrent states in all layers."""
        return sum(layer.recurrence.state for layer in self.layers if layer.recurrence)


def read_shape(model: Any) -> ModelShape:
    config = model.config.get_text_config()
    decoder = _text_decoder(model, config)
    tables = [module for module in decoder.modules() if isinstance(module, nn.Embedding)]
    vocabulary = config_value(config, "vocab_size") or max(t.num_embeddings for t in tables)
    hidden_size = config_value(config, "hidden_size") or max(t.embedding_dim for t in tables)
    head = model.get_output_embeddings()
    text_parameters = {id(p) for part in (decoder, head) if part for p in part.parameters()}

    weights: dict[int, Weight] = {}
    head_weight = None
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            is_matrix = parameter.ndim == 2
            weight = Weight(
                name=name,
                shape=tuple(parameter.shape),
                elements=parameter.numel(),
                is_linear=is_matrix and module is not head and bool(linear_features(module)),
                is_vocabulary=module is head or isinstance(module, nn.Embedding),
                is_text=id(parameter) in text_parameters,
            )
            weights.setdefault(id(parameter), weight)
            if module is head and is_matrix:
                head_weight = weight

    repeated = [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer)]
    # A model plugin without such layers counts as one layer.
    layers = tuple(read_layer(layer, config, hidden_size) for layer in repeated or [decoder])
    has_sinks = any(weight.name.endswith(".sinks") for weight in weights.values())
    attention_layers = sum(bool(layer.attention and not layer.recurrence) for layer in layers)
    known_layers = attention_layers + len(recurrent_layers(decoder))
    usual_layers = set(getattr(config, "layer_types", None) or ()) <= LAYER_TYPES
    uses_interface = any(forward_global(m, "ALL_ATTENTION_FUNCTIONS") for m in decoder.modules())
    is_capped = bool(getattr(config, "attn_logit_softcapping", None))
    logit_options = ("final_logit_softcapping", "logits_scaling", "logit_scale")
    return ModelShape(
        weights=tuple(weights.values()),
        head=head_weight,
        layers=layers,
        hidden_size=hidden_size,
        vocabulary=vocabulary,
        context_length=config_value(config, "max_position_embeddings") or None,
        has_tree=uses_interface
        and usual_layers
        and attention_layers > 0
        and known_layers == len(layers),
        keeps_scores=is_capped or not getattr(model, "_supports_sdpa", False),
        has_sinks=has_sinks,
        plain_head=all(getattr(config, name, None) in (None, 1) for name in logit_options),
        can_checkpoint=bool(repeated),
        quantization=stored_method(model.config),
    )


def _text_decoder(model: Any, text_config: Any) -> Any:
    """The language model inside a multimodal one, or else the model itself."""
    if text_config is model.config:
        return model
    return next(m for m in model.modules() if getattr(m, "config", None) is text_config)
