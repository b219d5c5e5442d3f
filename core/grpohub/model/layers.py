"""A model's repeated layers, and recomputing them in the backward pass to save memory."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from grpohub.errors import UsageError
from grpohub.model.attention.interface import running, running_pass
from grpohub.model.multimodal import language_model


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Those of the language model. A tower has no backward pass, and not every rank runs it."""
    modules = language_model(model).modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def recompute_layers(model: Any) -> None:
    """Turn on activation checkpointing. transformers' own switch works only in training mode."""
    if not (layers := repeated_layers(model)):
        raise UsageError(
            "learner.activation_checkpointing needs layers that subclass transformers' "
            f"GradientCheckpointingLayer, and {type(model).__name__} has none; turn it off."
        )
    for layer in layers:
        layer.forward = functools.partial(_recomputed, layer, model.config.get_text_config())


def _recomputed(layer: nn.Module, config: Any, *arguments: Any, **options: Any) -> Any:
    forward = functools.partial(type(layer).forward, layer, **options)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    tree_pass = running_pass.get()

    def run_layer(*arguments: Any) -> Any:
        with nullcontext() if tree_pass is None else running(config, tree_pass):
            return forward(*arguments)

    return checkpoint(run_layer, *arguments, use_reentrant=False, preserve_rng_state=False)
