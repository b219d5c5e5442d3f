"""Finding the layers of a model that a fused kernel can replace, and replacing their forward pass.

Only the given model's own modules change. transformers' classes stay as they are.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from grpohub.model.adapters import GATED
from grpohub.model.forward_globals import forward_global, replace_in_forward
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.recurrent_layers import patch_recurrent_layers

ROTARY = "apply_rotary_pos_emb"
GATED_NORMS = {f"{name}RMSNormGated" for name in ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")}
"""transformers' classes that compute norm(x) * activation(gate), and nothing else."""
MAX_DECODE_TOKENS = 1024
"""With more tokens than this, experts are bound by arithmetic, which torch's matmul does best."""


def patch_layers(model: nn.Module, kernels: Kernels) -> None:
    """Make the model's layers use those kernels that are on."""
    if kernels.rms_norm is not None:
        for norm in rms_norms(model):
            norm.forward = functools.partial(
                _norm_forward, kernels.rms_norm, weight_offset(norm), norm
            )
    if kernels.swiglu is not None:
        for mlp in swiglu_mlps(model):
            mlp.forward = functools.partial(_mlp_forward, kernels.swiglu, mlp)
    if kernels.rms_norm is not None and kernels.swiglu is not None:
        for norm in _gated_norms(model):
            norm.forward = functools.partial(_gated_norm_forward, kernels, norm)
    if kernels.rotary is not None:
        for layer in rotary_layers(model):
            fused = fused_rotary(kernels.rotary, forward_global(layer, ROTARY))
            replace_in_forward(layer, {ROTARY: fused})
    if kernels.delta_rule is not None:
        patch_recurrent_layers(model, kernels.delta_rule)
    if kernels.decode_experts is not None:
        for experts in gated_experts(model):
            experts.forward = functools.partial(_experts_forward, kernels.decode_experts, experts)


def with_parameters(layer: Any, **parameters: Tensor) -> Any:
    """A shallow copy of the layer that has these parameters."""
    changed = copy.copy(layer)
    changed._parameters = parameters
    return changed


def rms_norms(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("RMSNorm")
        and isinstance(epsilon(module), float)
        and [weight.ndim for weight in module.parameters()] == [1]
        and hasattr(module, "weight")
        and len(inspect.signature(type(module).forward).parameters) == 2
    ]


def epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def weight_offset(norm: Any) -> float:
    """What the norm adds to its weight: 0 in Llama, and 1 in Gemma and Qwen3.5."""
    zeros = torch.zeros(norm.weight.shape)
    output = type(norm).forward(with_parameters(norm, weight=zeros), zeros[None] + 1)
    return float(output.any())


def swiglu_mlps(model: nn.Module) -> list[Any]:
    gated: list[Any] = [module for module in model.modules() if type(module).__name__ in GATED]
    return [mlp for mlp in gated if type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation")]


def _gated_norms(model: nn.Module) -> list[Any]:
    norms = (module for module in model.modules() if type(module).__name__ in GATED_NORMS)
    return [norm for norm in norms if getattr(norm, "activation", "silu") == "silu"]


def gated_experts(model: nn.Module) -> list[Any]:
    """The mixtures of experts that follow transformers' experts interface."""
    return [
        module
        for module in model.modules()
        if getattr(module, "has_gate", False)
        and isinstance(getattr(module, "gate_up_proj", None), Tensor)
        and not getattr(module, "has_post_expert_norm", False)
    ]


def rotary_layers(model: nn.Module) -> list[Any]:
    """The attention layers that rotate each feature of a head with one in its other half."""
    functions = {module: forward_global(module, ROTARY) for module in model.modules()}
    return [layer for layer, plain in functions.items() if plain and angle_copies(plain)]


@functools.cache
def angle_copies(rotary: Callable[..., Any]) -> int:
    """How often a model's `cos` holds each angle: twice in Llama, and once in gpt-oss.

    It is 0 if the function pairs features in another way, or takes other arguments.
    """
    head = torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]])
    for copies in (1, 2):
        sin = torch.ones(1, 1, 2 * copies)
        with suppress(RuntimeError, TypeError, IndexError):
            if rotary(head, head, 0 * sin, sin)[0].flatten().tolist() == [-3, -4, 1, 2]:
                return copies
    return 0


def fused_rotary(kernel: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A function that a layer can call as it calls `plain`."""
    copies = angle_copies(plain)

    def rotate(*arguments: Any, **named: Any) -> Any:
        if named or [getattr(argument, "ndim", None) for argument in arguments] != [4, 4, 3, 3]:
            return plain(*arguments, **named)
        return kernel(*arguments, arguments[-1].shape[-1] // copies)

    return rotate


def _norm_forward(
    kernel: Callable[..., Tensor], offset: float, norm: Any, hidden_states: Tensor
) -> Tensor:
    return kernel(hidden_states, norm.weight, epsilon(norm), offset)


def _gated_norm_forward(kernels: Any, norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return kernels.swiglu(gate, kernels.rms_norm(hidden_states, norm.weight, epsilon(norm), 0.0))


def _mlp_forward(kernel: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(kernel(mlp.gate_proj(x), mlp.up_proj(x)))


def _experts_forward(
    kernel: Callable[..., Tensor], experts: Any, x: Tensor, *routing: Tensor, **named: Tensor
) -> Tensor:
    is_decoding = torch.is_inference_mode_enabled() and len(x) <= MAX_DECODE_TOKENS
    if is_decoding and not named:
        return kernel(experts, x, *routing)
    return type(experts).forward(experts, x, *routing, **named)
