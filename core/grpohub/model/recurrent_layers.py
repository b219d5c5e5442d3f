"""Making transformers' recurrent layers run their convolution and their delta rule here.

transformers has no interface for them as it has for attention. But all such layers call the same
few functions by name, and those are replaced for the given model's own layers.
"""

import functools
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad
from transformers.activations import ACT2FN

from grpohub.model.attention.interface import running_pass
from grpohub.model.forward_globals import forward_global, replace_in_forward
from grpohub.model.recurrent.delta_rule import DeltaRuleKernel, Lengths
from grpohub.model.recurrent.interface import ConvSpec, DeltaRuleInputs, DeltaRuleSpec

_DELTA_RULE = "torch_chunk_gated_delta_rule"
_CONV_MODULE = "causal_conv1d_forward"
_CONV_WEIGHTS = "causal_conv1d_fn"
"""Older releases of transformers call this in place of the one above."""


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that are a short convolution, with or without a delta rule after it."""
    return [
        module
        for module in model.modules()
        if forward_global(module, _DELTA_RULE) or type(module).__name__.endswith("ShortConv")
    ]


def patch_recurrent_layers(model: nn.Module, kernel: DeltaRuleKernel) -> None:
    """`kernel` serves plain batches. A pass over a tree brings its own."""
    for layer in recurrent_layers(model):
        replacements = {
            _DELTA_RULE: functools.partial(_delta_rule, kernel, forward_global(layer, _DELTA_RULE)),
            _CONV_MODULE: functools.partial(_convolve_module, forward_global(layer, _CONV_MODULE)),
            _CONV_WEIGHTS: _convolve,
        }
        replace_in_forward(layer, replacements)


def _convolve_module(
    original: Any, conv: nn.Conv1d, x: Tensor, cache: Any, layer: int, **options: Any
) -> Tensor:
    if cache is not None:
        return original(conv, x, cache, layer, **options)
    return _convolve(x, conv.weight.squeeze(1), conv.bias, **options)


def _convolve(
    x: Tensor,  # [rows, channels, tokens]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    channels, width = weight.shape
    tree_pass = running_pass.get()
    if tree_pass is None or dilation != 1:
        padded = pad(x.to(weight.dtype), ((width - 1) * dilation, 0))
        output = conv1d(padded, weight[:, None], bias, dilation=dilation, groups=channels)
        return (ACT2FN[activation](output) if activation else output).to(x.dtype)
    spec = ConvSpec(channels, width, bias is not None, activation)
    offset = tree_pass.add_state(spec)
    assert tree_pass.recurrence is not None
    return tree_pass.recurrence.convolve(offset, spec, x.squeeze(0).T, weight, bias).T[None]


def _delta_rule(
    kernel: DeltaRuleKernel,
    original: Any,
    query: Tensor,  # [rows, tokens, key heads, key size]
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if options.get("output_final_state") or not options.get("use_qk_l2norm_in_kernel"):
        return original(query, key, value, g=g, beta=beta, **options)
    inputs = DeltaRuleInputs(*(x.flatten(0, 1) for x in (query, key, value, g, beta)))
    rows, tokens, key_heads, key_size = key.shape
    spec = DeltaRuleSpec(key_heads, value.shape[2], key_size, value.shape[3])
    if (tree_pass := running_pass.get()) is None:
        initial = g.new_zeros(rows, *spec.shape).float()
        output, _ = kernel(inputs, initial, Lengths(np.full(rows, tokens), key.device))
    else:
        assert tree_pass.recurrence is not None
        output = tree_pass.recurrence.delta_rule(tree_pass.add_state(spec), spec, inputs)
    return output.unflatten(0, (rows, tokens)), None
