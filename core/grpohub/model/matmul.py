"""Faster float32 matmuls on a CPU, for weights that get no gradient.

The operators are private to torch, and some builds lack them. Each is tried before it is used.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor], Tensor]

TYPICAL_ROWS = 32
BLOCK = 512
"""FBGEMM pads a float16 weight's columns to a multiple of this, so a small rest runs apart."""
MAX_PACKED_ELEMENTS = 2**21
"""The most elements packed in one block. Small blocks reuse memory that the trainer has freed."""
LOSSLESS = 2e-8
"""A relative error well under float32's own rounding."""
MIN_FLOAT16_ELEMENTS = 2**19
"""With fewer weight elements, running the adapter separately costs what float16 storage gains."""
MIN_ONEDNN_ELEMENTS = 2**16
"""A matmul with fewer weight elements does not repay oneDNN's overhead for each call."""


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether `onednn_linear` and `add_frozen` support these tensors, and are faster on them."""
    exact = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and exact and weight.numel() >= MIN_ONEDNN_ELEMENTS and _works(_onednn)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` by oneDNN, which makes better use of some CPUs than torch's default library."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def use_onednn(frozen_modules: Iterable[Any]) -> None:
    """Make the linear layers among these, which no gradient passes, use oneDNN where it suits."""
    for layer in frozen_modules:
        is_plain = type(layer) is torch.nn.Linear
        if is_plain:
            layer.forward = functools.partial(_frozen_forward, layer)


def _frozen_forward(layer: Any, x: Tensor) -> Tensor:
    is_faster = not torch.is_grad_enabled() and suits_onednn(x, layer.weight)
    return (onednn_linear if is_faster else torch.nn.functional.linear)(x, layer.weight, layer.bias)


def add_frozen(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """total + x times the transposed weight, with gradients for the first two."""
    return _AddFrozen.apply(total, x, weight)


class _AddFrozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        # As a saved tensor, it would make activation checkpointing recompute up to this point.
        ctx.weight = weight
        return onednn_linear(x, weight).add_(total)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        grad_x = onednn_linear(gradient, ctx.weight.T) if ctx.needs_input_grad[1] else None
        return gradient, grad_x, None


def packed(weight: Tensor, bias: Tensor | None) -> Matmul:
    """A linear function with a prepacked weight, so that no call has to reorder it."""
    if not (weight.is_cpu and _works(_packed)):
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    if bias is not None or weight.numel() <= MAX_PACKED_ELEMENTS:
        return _packed(weight, bias)
    rows = 64 * max(1, MAX_PACKED_ELEMENTS // weight.shape[1] // 64)
    parts = [_packed(part, None) for part in weight.split(rows)]
    return lambda x: torch.cat([part(x) for part in parts], -1)


def from_float16(weight: Tensor, bias: Tensor | None) -> Matmul | None:
    """A linear function that computes in float32 from float16 weights, and so reads half as much.

    Building it is slow. Returns None unless float16 holds the weight without loss, as it does for
    a model that was published in 16 bits.
    """
    if not (weight.is_cpu and _works(_from_float16)):
        return None
    if not (weight.half() - weight).norm() <= LOSSLESS * weight.norm():
        return None
    in_features = weight.shape[1]
    if in_features < BLOCK or not 0 < in_features % BLOCK <= BLOCK // 4:
        return _from_float16(weight, bias)
    cut = in_features - in_features % BLOCK
    main_matmul = _from_float16(weight[:, :cut], bias)
    tail_weight = weight.detach()[:, cut:].T.contiguous()

    def multiply(x: Tensor) -> Tensor:
        rows = x.reshape(-1, in_features)
        return main_matmul(rows[:, :cut]).addmm_(rows[:, cut:], tail_weight).view(*x.shape[:-1], -1)

    return multiply


def _onednn(weight: Tensor, bias: Tensor | None) -> Matmul:
    # The backward pass gives the weight in this memory layout.
    transposed = weight.T.contiguous().T
    return lambda x: onednn_linear(x, transposed, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Matmul:
    prepacked = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, prepacked, bias, "none", [], "")


def _from_float16(weight: Tensor, bias: Tensor | None) -> Matmul:
    prepacked = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, prepacked)


@functools.cache
def _works(make: Callable[[Tensor, Tensor | None], Matmul]) -> bool:
    # The input needs more than 16 bits, so a library that rounds it too fails.
    weight = torch.arange(6.0).view(2, 3)
    bias = torch.ones(2)
    x = torch.full((1, 3), 1 + 2**-16)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.equal(make(weight, bias)(x), x @ weight.T + bias)
    except (AttributeError, RuntimeError):
        return False
