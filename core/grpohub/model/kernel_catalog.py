"""Which fast kernels exist, and which of them a device is offered."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpohub.model.attention.paged import DecodeKernel
from grpohub.model.attention.varlen import VarlenKernel, flash_varlen
from grpohub.model.device import Placement
from grpohub.model.recurrent.delta_rule import DeltaRuleKernel, fused_delta_rule
from grpohub.model.recurrent.interface import Recurrence

NAMES = {
    "varlen_attention": "variable-length FlashAttention",
    "delta_rule": "flash-linear-attention",
    "decode_attention": "paged decode attention",
    "decode_recurrence": "in-place recurrent decoding",
    "decode_experts": "grouped expert matmuls",
    "rms_norm": "fused RMSNorm",
    "rotary": "fused rotary embeddings",
    "swiglu": "fused SwiGLU",
    "log_softmax": "fused log-softmax",
}
"""What the log calls each field of `Kernels`."""
CHAIN_KERNELS = ("varlen_attention", "delta_rule")
"""The kernels that run the chains of a prefix tree, in prefill and in the trainer."""
LAYER_KERNELS = ("rms_norm", "rotary", "swiglu")
"""The kernels that treat each token by itself, and so serve every kind of pass."""


@dataclass(frozen=True)
class Kernels:
    """Faster replacements for parts of a forward pass. Where one is None, the plain path runs."""

    varlen_attention: VarlenKernel | None = None
    delta_rule: DeltaRuleKernel | None = None
    decode_attention: DecodeKernel | None = None
    decode_recurrence: Callable[[Tensor], Recurrence] | None = None
    decode_experts: Callable[[Any, Tensor, Tensor, Tensor], Tensor] | None = None
    rms_norm: Callable[[Tensor, Tensor, float, float], Tensor] | None = None
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]] | None = None
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    log_softmax: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]] | None = None

    def names(self, *fields: str) -> list[str]:
        """The names of those among these fields that are on."""
        return [NAMES[field] for field in fields if getattr(self, field) is not None]


def _imported_on_use(module: str, name: str) -> Callable[..., Any]:
    """Only some builds of torch bring Triton. Its absence is an error for the probe to report."""

    def call(*arguments: Any) -> Any:
        return getattr(importlib.import_module(f"grpohub.model.{module}"), name)(*arguments)

    return call


TRITON_KERNELS = Kernels(
    decode_attention=_imported_on_use("attention.triton_decode", "decode_attention"),
    decode_recurrence=_imported_on_use("recurrent.triton_decode", "DecodeRecurrence"),
    decode_experts=_imported_on_use("kernels.triton_experts", "experts_forward"),
    rms_norm=_imported_on_use("kernels.triton_norm", "rms_norm"),
    rotary=_imported_on_use("kernels.triton_rotary", "rotary"),
    swiglu=_imported_on_use("kernels.triton_swiglu", "swiglu"),
    log_softmax=_imported_on_use("kernels.triton_log_softmax", "score_logits"),
)
"""None of these is tuned at run time, or compiled again for another number of tokens."""


def offered_kernels(placement: Placement) -> Kernels:
    """The kernels to probe on this device."""
    if placement.device.type != "cuda":
        return Kernels()
    if placement.dtype != torch.bfloat16:
        return TRITON_KERNELS
    return replace(TRITON_KERNELS, varlen_attention=flash_varlen, delta_rule=fused_delta_rule)
