"""Cheaper arithmetic for PEFT's plain LoRA layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from grpohub.model import matmul

GATED = {
    "Gemma2MLP",
    "Gemma3MLP",
    "GraniteMLP",
    "LlamaMLP",
    "MistralMLP",
    "Qwen2MLP",
    "Qwen3MLP",
    "Qwen3NextMLP",
    "Qwen3_5MLP",
    "Qwen3_5MoeMLP",
}
"""transformers' classes that compute down(activation(gate(x)) * up(x)), and nothing else."""


def is_plain_lora(layer: Any) -> bool:
    """Whether this is a linear layer plus scale x B x A, and nothing else."""
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    )


def merged_weight(layer: Any) -> Tensor:
    """The base weight plus the adapter's update, as a new tensor."""
    down, up, scale = lora_factors(layer)
    return torch.addmm(layer.weight, up, down, alpha=scale)


def fuse_adapters(model: nn.Module) -> None:
    """Add each adapter's output in place, where PEFT makes three tensors of that size."""
    for layer in model.modules():
        if is_plain_lora(layer):
            layer.forward = functools.partial(_fused_lora_forward, layer)
        elif type(layer).__name__ in GATED and is_plain_lora(layer.down_proj):
            layer.forward = functools.partial(_gated_mlp_forward, layer)


def with_adapter_output(layer: Any, base: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A forward pass without gradients that adds the layer's adapter to the output of `base`."""
    down, up, scale = lora_factors(layer)
    # These are views, so they follow in-place weight updates.
    down = down.detach().T
    up = up.detach().T

    def forward(x: Tensor) -> Tensor:
        output = base(x)
        output.view(-1, up.shape[1]).addmm_(x.reshape(-1, len(down)).mm(down), up, alpha=scale)
        return output

    return forward


def _fused_lora_forward(layer: Any, x: Tensor) -> Tensor:
    down, up, scale = lora_factors(layer)
    rows = x.reshape(-1, x.shape[-1])
    output = linear(linear(rows, down) * scale, up, layer.bias)
    # The large matmul comes last, so that a recomputation can stop before it.
    if not layer.weight.requires_grad and matmul.suits_onednn(rows, layer.weight):
        output = matmul.add_frozen(output, rows, layer.weight)
    else:
        output.addmm_(rows.to(output.dtype), layer.weight.T.to(output.dtype))
    return output.view(*x.shape[:-1], -1)


def _gated_mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    """Run a gated MLP, saving two intermediate tensors for the backward pass instead of four.

    That is a quarter less activation memory in all.
    """

    def activate_and_project(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    projections = mlp.gate_proj(x), mlp.up_proj(x)
    # On a GPU, the Python overhead of checkpointing would leave the device waiting.
    if not (torch.is_grad_enabled() and x.is_cpu):
        return activate_and_project(*projections)
    return checkpoint(
        activate_and_project, *projections, use_reentrant=False, preserve_rng_state=False
    )


def lora_factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    """The adapter's A, its B and its scale."""
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
