"""Finding the layers of a model that a fused kernel can replace, and replacing their forward pass.

Only the given model's own modules change. transformers' classes stay as they are.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from grpohub.policy.adapters import GATED
from grpohub.policy.kernels.catalog import Kernels, Rotary

_ROTARY = "apply_rotary_pos_emb"


def rms_norms(model: nn.Module) -> list[Any]:
    """The norms that are written as Llama's is. Gemma's, for one, add 1 to their weight."""
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("RMSNorm")
        and hasattr(module, "variance_epsilon")
        and [name for name, _ in module.named_parameters()] == ["weight"]
        and len(inspect.signature(type(module).forward).parameters) == 2
    ]


def swiglu_mlps(model: nn.Module) -> list[Any]:
    gated: list[Any] = [module for module in model.modules() if type(module).__name__ in GATED]
    return [mlp for mlp in gated if type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation")]


def rotary_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if rotary_function(type(module)) is not None]


def rotary_function(layer_class: Any) -> Rotary | None:
    """The function with which layers of this class rotate their queries and keys, if any."""
    forward = inspect.unwrap(layer_class.forward)
    if not inspect.isfunction(forward) or _ROTARY not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(_ROTARY)


def patch_layers(model: nn.Module, kernels: Kernels) -> None:
    """Make the model's norms, MLPs and attention layers use those kernels that are on."""
    if kernels.rms_norm is not None:
        for norm in rms_norms(model):
            norm.forward = functools.partial(_norm_forward, kernels.rms_norm, norm)
    if kernels.swiglu is not None:
        for mlp in swiglu_mlps(model):
            mlp.forward = functools.partial(_mlp_forward, kernels.swiglu, mlp)
    if kernels.fuse_rotary is not None:
        for layer in rotary_layers(model):
            forward = _with_fused_rotary(type(layer), kernels.fuse_rotary)
            layer.forward = functools.partial(forward, layer)


def _norm_forward(kernel: Callable[..., Tensor], norm: Any, hidden_states: Tensor) -> Tensor:
    return kernel(hidden_states, norm.weight, norm.variance_epsilon)


def _mlp_forward(kernel: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(kernel(mlp.gate_proj(x), mlp.up_proj(x)))


def _with_fused_rotary(layer_class: Any, fuse: Callable[[Any], Rotary]) -> Callable[..., Any]:
    """A copy of the class's `forward` in which the rotary function's name means the fused one."""
    forward = inspect.unwrap(layer_class.forward)
    namespace = forward.__globals__ | {_ROTARY: fuse(rotary_function(layer_class))}
    copy = types.FunctionType(
        forward.__code__, namespace, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
