"""The probes of the kernels that treat each token by itself."""

import functools
from typing import Any

import torch
from torch import Tensor

from grpohub.model.forward_globals import forward_global
from grpohub.model.kernels import comparing, patching
from grpohub.model.kernels.comparing import (
    TOLERANCE,
    compare_with_gradients,
    random_tensors,
    require_close,
)
from grpohub.model.network import Network

TOKENS = 19
PROBE_EPS = 0.1
"""Stands in for a norm's own epsilon, which is too small to show."""
PROBE_EXPERTS = 5


def rms_norm(network: Network, kernel: Any) -> None:
    norms = {
        (type(norm), len(norm.weight)): norm for norm in patching.rms_norms(network.language_model)
    }
    for (_, size), norm in norms.items():
        offset = patching.weight_offset(norm)
        compare_with_gradients(
            network.placement,
            lambda x, weight: kernel(x, weight, PROBE_EPS, offset),  # noqa: B023
            functools.partial(_plain_norm, norm),
            random_tensors(network.placement, (2, TOKENS, size), (size,)),
        )


def _plain_norm(norm: Any, x: Tensor, weight: Tensor) -> Tensor:
    changed = patching.with_parameters(norm, weight=weight)
    changed.eps = PROBE_EPS
    changed.variance_epsilon = PROBE_EPS
    return type(norm).forward(changed, x)


def rotary(network: Network, kernel: Any) -> None:
    layers = patching.rotary_layers(network.language_model)
    size = next((spec.key_size for spec in network.attention_specs), 64)
    for plain in {forward_global(layer, patching.ROTARY) for layer in layers}:
        half = size // 4 if _rotates_parts(plain) else size // 2
        angles = (1, TOKENS, half * patching.angle_copies(plain))
        query, key, cos, sin = random_tensors(
            network.placement, (2, TOKENS, 10, size), (2, TOKENS, 2, size), angles, angles
        )
        fast_rotation = functools.partial(_rotate, patching.fused_rotary(kernel, plain), cos, sin)
        plain_rotation = functools.partial(_rotate, plain, cos, sin)
        compare_with_gradients(network.placement, fast_rotation, plain_rotation, [query, key])


def _rotates_parts(plain: Any) -> bool:
    """Whether the function can rotate a part of each head, as that of Qwen3.5 does."""
    head = torch.ones(1, 1, 1, 8)
    try:
        plain(head, head, torch.ones(1, 1, 2), torch.ones(1, 1, 2))
    except RuntimeError:
        return False
    return True


def _rotate(rotate: Any, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.cat(rotate(query.transpose(1, 2), key.transpose(1, 2), cos, sin), dim=1)


def swiglu(network: Network, kernel: Any) -> None:
    mlp = patching.swiglu_mlps(network.language_model)[0]
    shape = (1, TOKENS, mlp.down_proj.in_features)
    inputs = random_tensors(network.placement, shape, shape)
    compare_with_gradients(
        network.placement, kernel, lambda gate, up: mlp.act_fn(gate) * up, inputs
    )


@torch.inference_mode()
def experts(network: Network, kernel: Any) -> None:
    """A few experts of the real shape, the last of which gets no token."""
    placement = network.placement
    layer = patching.gated_experts(network.language_model)[0]
    shapes = {name: (PROBE_EXPERTS, *p.shape[1:]) for name, p in layer.named_parameters()}
    tensors = (tensor / 16 for tensor in random_tensors(placement, *shapes.values()))
    few = patching.with_parameters(layer, **dict(zip(shapes, tensors, strict=True)))
    few.num_experts = PROBE_EXPERTS
    hidden_size = layer.gate_up_proj.shape[1 if layer.is_transposed else 2]
    for rows in comparing.DECODE_BATCH_SIZES:
        x, scores = random_tensors(placement, (rows, hidden_size), (rows, PROBE_EXPERTS - 1))
        weights, chosen = scores.softmax(-1).topk(2)
        with placement.autocast():
            expected = type(layer).forward(few, x, chosen, weights)
            require_close(kernel(few, x, chosen, weights), expected, TOLERANCE[placement.dtype])


def log_softmax(network: Network, kernel: Any) -> None:
    vocabulary = network.model.get_output_embeddings().out_features
    (logits,) = random_tensors(network.placement, (TOKENS, vocabulary))
    targets = torch.arange(TOKENS, device=logits.device) * 7919 % vocabulary
    temperature = 0.7
    found = kernel(logits, targets, temperature)
    scaled = (logits.float() / temperature).requires_grad_()
    distribution = torch.distributions.Categorical(logits=scaled)
    logprobs = distribution.log_prob(targets)
    expected = (logprobs, distribution.entropy(), *torch.autograd.grad(logprobs.sum(), scaled))
    tolerances = [TOLERANCE[dtype] for dtype in (torch.float32, torch.float32, logits.dtype)]
    for result, reference, tolerance in zip(found, expected, tolerances, strict=True):
        require_close(result, reference, tolerance)
