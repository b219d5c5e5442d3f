"""Cheaper arithmetic for PEFT's plain LoRA layers."""

import functools
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear


def is_plain_lora(layer: Any) -> bool:
    """Whether this is a linear layer plus scale x B x A, and nothing else."""
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    )


def merged_weight(layer: Any) -> Tensor:
    """A new tensor. The layer is left as it is."""
    down, up, scale = _factors(layer)
    return torch.addmm(layer.weight, up, down, alpha=scale)


def fuse_adapters(model: nn.Module) -> None:
    """Add each adapter's output in place, where PEFT makes three tensors of that size."""
    for layer in filter(is_plain_lora, model.modules()):
        layer.forward = functools.partial(_fused, layer)


def _fused(layer: Any, x: Tensor) -> Tensor:
    down, up, scale = _factors(layer)
    rows = x.reshape(-1, x.shape[-1])
    output = linear(rows, layer.weight, layer.bias)
    output.addmm_(linear(rows, down) * scale, up.T.to(output.dtype))
    return output.view(*x.shape[:-1], -1)


def _factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
