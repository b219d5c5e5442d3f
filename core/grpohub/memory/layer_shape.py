"""The sizes of one decoder layer that decide its activations and its cache."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpohub.model.recurrent_layers import recurrent_layers

_MIXER = re.compile(r"attn|attention|mamba|mixer|conv")
"""Matches the names of the modules that mix tokens. All other projections are feed-forward."""
_DELTA_RULE_CHUNK = 64


@dataclass(frozen=True)
class Attention:
    """Each size but `heads` is a number of features per token, over all heads."""

    heads: int
    queries: int
    keys_and_values: int
    outputs: int
    latent: int
    """The compressed queries, keys and values of latent attention."""
    gate: int
    """The output gate that some query projections also compute."""


@dataclass(frozen=True)
class Recurrence:
    """A linear-attention, state-space or convolution layer."""

    outputs: int
    conv_channels: int
    state: int
    """The elements that it caches for each sequence, whatever the length."""
    scan: int
    """The float32 elements that the plain scan saves per token for the backward pass."""
    fused_scan: int | None = None
    """The 16-bit elements that it saves instead if it is a delta rule and runs fused."""


@dataclass(frozen=True)
class LayerShape:
    normalized: int
    """The features per token that pass through a norm."""
    projections: int
    """The number of projections that read the residual stream."""
    mlp: int
    """The intermediate size of the dense MLP, or of the shared experts."""
    mlp_class: str
    gated: bool
    active_experts: int
    expert_size: int
    clamps_experts: bool
    """Whether its experts clamp their gate and their up projection, as gpt-oss's do."""
    attention: Attention | None
    recurrence: Recurrence | None


def linear_features(module: nn.Module) -> tuple[int, int] | None:
    """A linear layer's input and output features, or None for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return None


def config_value(config: Any, *names: str, default: int = 0) -> int:
    """The first of these names that the config sets. Of a value per layer, the largest."""
    # A config raises when it is asked directly for a value that differs between its layers.
    per_layer = getattr(config, "per_layer_attributes", None) or ()
    for name in names:
        if name in per_layer:
            value: Any = [getattr(layer, name) or 0 for layer in config.per_layer_config]
        else:
            value = getattr(config, name, None)
        if isinstance(value, list | tuple) and value:
            value = max(value)
        if isinstance(value, int) and value:
            return value
    return default


def read_layer(layer: nn.Module, config: Any, hidden_size: int) -> LayerShape:
    modules = dict(layer.named_modules())
    linears = {name: f for name, module in modules.items() if (f := linear_features(module))}
    feed_forward = {name: f for name, f in linears.items() if not _MIXER.search(name)}
    mlp = sum(inputs for inputs, outputs in feed_forward.values() if outputs == hidden_size)
    up_features = sum(outputs for inputs, outputs in feed_forward.values() if inputs == hidden_size)

    recurrent_name = _recurrent_module(modules)
    recurrence = None
    if recurrent_name is not None:
        recurrence = _read_recurrence(modules[recurrent_name], config, hidden_size)
    attention_linears = {
        name.rpartition(".")[2]: features
        for name, features in linears.items()
        if name not in feed_forward and name.rpartition(".")[0] != recurrent_name
    }
    attention = _read_attention(attention_linears, config) if attention_linears else None

    experts = [p for name, p in layer.named_parameters() if p.ndim == 3 and "expert" in name]
    top_k = config_value(config, "num_experts_per_tok", "top_k_experts", "moe_topk", default=1)
    # A gated expert has three matrices of one size.
    expert_size = sum(p[0].numel() for p in experts) // (3 * hidden_size)
    return LayerShape(
        normalized=_normalized_features(modules, attention),
        projections=sum(inputs == hidden_size for inputs, _ in linears.values()),
        mlp=mlp,
        mlp_class=type(modules.get("mlp")).__name__,
        gated=up_features >= 2 * mlp,
        active_experts=top_k if experts else 0,
        expert_size=expert_size,
        clamps_experts=any(hasattr(module, "limit") for module in modules.values()),
        attention=attention,
        recurrence=recurrence,
    )


def _recurrent_module(modules: dict[str, nn.Module]) -> str | None:
    """The name of the module that holds a causal convolution, as all recurrent layers do."""
    convolutions = (name for name, module in modules.items() if isinstance(module, nn.Conv1d))
    return next((name.rpartition(".")[0] for name in convolutions), None)


def _read_attention(linears: dict[str, tuple[int, int]], config: Any) -> Attention:
    heads = config_value(config, "num_attention_heads", default=1)
    default_head_size = config_value(config, "hidden_size") // heads
    head_size = config_value(config, "head_dim", default=default_head_size)
    outputs = linears["o_proj"][0] if "o_proj" in linears else heads * head_size
    if "kv_b_proj" in linears:
        # transformers caches latent attention's keys and values after it has expanded them.
        keys_and_values = linears["kv_b_proj"][1] + heads * config_value(config, "qk_rope_head_dim")
        latent = linears["kv_b_proj"][0] + config_value(config, "q_lora_rank")
        return Attention(heads, keys_and_values - outputs, keys_and_values, outputs, latent, 0)
    if "k_proj" in linears:
        keys_and_values = linears["k_proj"][1] + linears.get("v_proj", linears["k_proj"])[1]
    else:
        all_heads = 1 if getattr(config, "multi_query", False) else heads
        kv_heads = config_value(config, "num_key_value_heads", default=all_heads)
        keys_and_values = 2 * kv_heads * outputs // heads
    gate = max(0, linears["q_proj"][1] - outputs) if "q_proj" in linears else 0
    return Attention(heads, outputs, keys_and_values, outputs, 0, gate)


def _read_recurrence(mixer: nn.Module, config: Any, hidden_size: int) -> Recurrence:
    convolutions = [module for module in mixer.modules() if isinstance(module, nn.Conv1d)]
    channels = sum(convolution.in_channels for convolution in convolutions)
    conv_state = sum(conv.in_channels * (conv.kernel_size[0] - 1) for conv in convolutions)
    outputs = getattr(getattr(mixer, "out_proj", None), "in_features", hidden_size)
    decay = getattr(mixer, "A_log", None)
    if decay is None:
        return Recurrence(outputs, channels, conv_state, 0)
    names = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
    state_size = config_value(config, *names, default=128)
    state = outputs * state_size
    if decay.ndim == 2:
        # Mamba's scan keeps each token's decay and state, and their inputs.
        return Recurrence(outputs, channels, conv_state + state, 3 * state)
    # A chunked scan keeps, for each head, 7 variants of the queries and keys, 8 of the values and
    # the gated output, 5 matrices over the pairs of tokens in a chunk, and each chunk's state.
    heads = decay.numel()
    chunk = config_value(config, "mamba_chunk_size", "chunk_size", default=_DELTA_RULE_CHUNK)
    scan = 7 * heads * state_size + 8 * outputs + 5 * heads * chunk + state // chunk
    # The fused kernel keeps the queries, keys and values and one such matrix, and the gated norm
    # keeps three tensors of the output's size.
    fused_scan = 2 * heads * state_size + 4 * outputs + heads * chunk
    is_delta_rule = bool(recurrent_layers(mixer))
    return Recurrence(
        outputs, channels, conv_state + state, scan, fused_scan if is_delta_rule else None
    )


def _normalized_features(modules: dict[str, nn.Module], attention: Attention | None) -> int:
    features = 0
    for name, module in modules.items():
        weight = getattr(module, "weight", None)
        if "Norm" not in type(module).__name__ or weight is None:
            continue
        # These two have the weights of one head, and normalize all heads.
        if attention and name.endswith("q_norm"):
            features += attention.queries
        elif attention and name.endswith("k_norm"):
            features += attention.keys_and_values // 2
        else:
            features += weight.numel()
    return features
