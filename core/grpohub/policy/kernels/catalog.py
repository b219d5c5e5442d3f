"""Which fast kernels exist, and which of them a device is offered."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpohub.policy.attention.paged import DecodeKernel
from grpohub.policy.attention.varlen import VarlenKernel, flash_varlen
from grpohub.policy.device import Placement

Rotary = Callable[..., tuple[Tensor, Tensor]]

NAMES = {
    "varlen_attention": "variable-length FlashAttention",
    "decode_attention": "paged decode attention",
    "rms_norm": "fused RMSNorm",
    "fuse_rotary": "fused rotary embeddings",
    "swiglu": "fused SwiGLU",
    "log_softmax": "fused log-softmax",
}
"""What the log calls each field of `Kernels`."""


@dataclass(frozen=True)
class Kernels:
    """Faster replacements for parts of a forward pass. Where one is None, the plain path runs."""

    varlen_attention: VarlenKernel | None = None
    decode_attention: DecodeKernel | None = None
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    fuse_rotary: Callable[[Rotary], Rotary] | None = None
    """From a model's own `apply_rotary_pos_emb` to a faster one."""
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    log_softmax: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] | None = None
    """Computes `score_logits`."""

    def names(self, *fields: str) -> list[str]:
        """The names of those among these fields that are on."""
        return [NAMES[field] for field in fields if getattr(self, field) is not None]


def offered_kernels(placement: Placement) -> Kernels:
    """The kernels to probe on this device."""
    if placement.device.type != "cuda":
        return Kernels()
    return Kernels(
        varlen_attention=flash_varlen if placement.dtype == torch.bfloat16 else None,
        decode_attention=triton_decode_attention,
        rms_norm=rms_norm,
        fuse_rotary=compiled,
        swiglu=compiled_swiglu,
        log_softmax=compiled_score_logits,
    )


def triton_decode_attention(*arguments: Any) -> Tensor:
    # Only some builds of torch bring Triton. Its absence is an error for the probe to report.
    from grpohub.policy.attention.triton_decode import decode_attention

    return decode_attention(*arguments)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch's fused operator, which accumulates in float32 without a float32 copy of `x`."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under `torch.compile`, for inputs of any size."""
    return torch.compile(function, dynamic=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def compiled_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    # With flat inputs, one compiled kernel serves every shape of batch.
    return compiled(swiglu)(gate.flatten(), up.flatten()).view_as(gate)


def score_logits(
    logits: Tensor, targets: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, the entropies, and the log-probs' gradient in the scaled logits.

    The gradient has the dtype of `logits` [tokens, vocabulary]. The arithmetic is in float32.
    """
    scaled = logits.float() / temperature
    log_p = scaled - scaled.logsumexp(-1, keepdim=True)
    p = log_p.exp()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    logprobs = torch.where(is_target, log_p, 0.0).sum(-1)
    return logprobs, -(p * log_p).sum(-1), (is_target.float() - p).to(logits.dtype)


def compiled_score_logits(
    logits: Tensor, targets: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return compiled(score_logits)(logits, targets, temperature)
