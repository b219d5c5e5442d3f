"""What a model is like under any settings, read from its config and its modules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from grpohub.memory.tower import Tower, read_tower
from grpohub.model.forward_globals import forward_global
from grpohub.model.layers import repeated_layers
from grpohub.model.multimodal import tower_parameters
from grpohub.model.probe import LAYER_TYPES
from grpohub.model.quantization import stored_method
from grpohub.model.recurrent_layers import recurrent_layers

_LOGIT_OPTIONS = ("final_logit_softcapping", "logits_scaling", "logit_scale")
_SPLIT_SIZES = (
    *("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"),
    *("intermediate_size", "moe_intermediate_size"),
)
_LOADED_IN_FULL = (None, "mxfp4", "fp8")


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    in_largest_tensor: int
    in_largest_layer: int
    outside_layers: int
    """The parameters of the embeddings, the last norm and the output head."""
    in_towers: int
    in_experts: int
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
    split_sizes: int
    """The greatest common divisor of the heads and widths that tensor parallelism splits."""
    kv_heads: int

    @property
    def stays_quantized(self) -> bool:
        """Whether it loads in a format that FSDP2 cannot shard, and may be smaller than planned."""
        return self.quantization not in _LOADED_IN_FULL

    def splits_over(self, gpus: int) -> bool:
        """Whether vLLM takes this tensor-parallel size. It repeats KV heads that are too few."""
        shares_kv_heads = self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0
        return self.split_sizes % gpus == 0 and shares_kv_heads


def read_shape(model: Any) -> ModelShape:
    config = model.config.get_text_config()
    decoder = text_decoder(model)
    tables = [module for module in decoder.modules() if isinstance(module, nn.Embedding)]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    parameters = _count(model.parameters())
    in_layers = [_count(layer.parameters()) for layer in repeated_layers(decoder)]
    in_towers = _count(tower_parameters(model))
    return ModelShape(
        parameters=parameters,
        in_largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        in_largest_layer=max(in_layers, default=0),
        outside_layers=parameters - sum(in_layers) - in_towers,
        in_towers=in_towers,
        in_experts=_count(p for name, p in model.named_parameters() if is_of_experts(name)),
        rows_and_columns=sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in matrices),
        layers=len(in_layers),
        hidden_size=getattr(config, "hidden_size", 0) or max(t.embedding_dim for t in tables),
        vocabulary=getattr(config, "vocab_size", 0) or max(t.num_embeddings for t in tables),
        context_length=getattr(config, "max_position_embeddings", None),
        has_tree=_has_tree(decoder, config),
        plain_head=all(getattr(config, name, None) in (None, 1) for name in _LOGIT_OPTIONS),
        has_fused_experts=any(p.ndim == 3 and "experts" in n for n, p in model.named_parameters()),
        quantization=stored_method(model.config),
        tower=read_tower(model.config),
        split_sizes=math.gcd(*(_size(config, name) for name in _SPLIT_SIZES)) or 1,
        kv_heads=_size(config, "num_key_value_heads") or _size(config, "num_attention_heads") or 1,
    )


def is_of_experts(name: str) -> bool:
    """Whether the parameter of this name belongs to routed experts, or to their adapter."""
    return "experts" in name.split(".")


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _size(config: Any, name: str) -> int:
    """The size, or 0 if the config has none that holds for all layers."""
    size = config.to_dict().get(config.attribute_map.get(name, name))
    return size if isinstance(size, int) else 0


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
