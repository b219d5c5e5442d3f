"""What a model is like under any settings, read from its config and its modules."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from grpohub.memory.tower import Tower, read_tower
from grpohub.model.forward_globals import forward_global
from grpohub.model.layers import repeated_layers
from grpohub.model.probe import LAYER_TYPES
from grpohub.model.quantization import stored_method
from grpohub.model.recurrent_layers import recurrent_layers

_LOGIT_OPTIONS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    rows_and_columns: int
    """Their number in all matrices. An adapter has as many weights for each unit of its rank."""
    layers: int
    """The layers that activation checkpointing would recompute. A model plugin may have none."""
    hidden_size: int
    vocabulary: int
    context_length: int | None
    has_tree: bool
    """Whether it can run on a prefix tree."""
    plain_head: bool
    """Whether its logits are neither scaled nor capped."""
    has_fused_experts: bool
    quantization: str | None
    """The method that the checkpoint is quantized with."""
    tower: Tower | None


def read_shape(model: Any) -> ModelShape:
    config = model.config.get_text_config()
    decoder = text_decoder(model)
    tables = [module for module in decoder.modules() if isinstance(module, nn.Embedding)]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    return ModelShape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        rows_and_columns=sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in matrices),
        layers=len(repeated_layers(decoder)),
        hidden_size=getattr(config, "hidden_size", 0) or max(t.embedding_dim for t in tables),
        vocabulary=getattr(config, "vocab_size", 0) or max(t.num_embeddings for t in tables),
        context_length=getattr(config, "max_position_embeddings", None),
        has_tree=_has_tree(decoder, config),
        plain_head=all(getattr(config, name, None) in (None, 1) for name in _LOGIT_OPTIONS),
        has_fused_experts=any(p.ndim == 3 and "experts" in n for n, p in model.named_parameters()),
        quantization=stored_method(model.config),
        tower=read_tower(model.config),
    )


def text_decoder(model: Any) -> Any:
    """The language model inside a multimodal one, or else the model itself."""
    config = model.config.get_text_config()
    return next(module for module in model.modules() if getattr(module, "config", None) is config)


def _has_tree(decoder: nn.Module, config: Any) -> bool:
    """What `probe` will find, as far as that is known without weights."""
    modules = list(decoder.modules())
    attention = [module for module in modules if forward_global(module, "ALL_ATTENTION_FUNCTIONS")]
    recurrent = recurrent_layers(decoder)
    convolutions = {module for module in modules if isinstance(module, nn.Conv1d)}
    return (
        bool(attention)
        and set(getattr(config, "layer_types", None) or ()) <= LAYER_TYPES
        and convolutions <= {module for layer in recurrent for module in layer.modules()}
        and len(attention) + len(recurrent) >= len(repeated_layers(decoder))
    )
