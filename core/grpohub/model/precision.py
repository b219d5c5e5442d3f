"""Copies of float32 trainable weights in the dtype that the forward pass computes in."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def compute_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For each trainable parameter, the narrowest dtype that changes no output under autocast.

    Autocast rounds a linear layer's weights at each call, so rounding them once loses nothing.
    Embeddings and norms are used as they are.
    """
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    linear = {id(p) for m in model.modules() if type(m) is nn.Linear for p in m.parameters()}
    rounded = linear - tables
    return {
        name: dtype if id(parameter) in rounded else parameter.dtype
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def copy_to_host(
    tensors: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Tensor]:
    """Copies on the CPU. Each is rounded on its device first, which halves the transfer."""
    copies = {}
    for name, tensor in tensors.items():
        rounded = tensor.to(dtypes[name])
        copies[name] = rounded.to("cpu", copy=rounded is tensor)
    return copies
