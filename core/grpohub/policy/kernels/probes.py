"""Comparing each fast kernel with the plain path, on the device, before a run relies on it.

The probes run single operations on random inputs. That allows a tight tolerance and long
sequences, and it needs none of the model's weights, which FSDP may have sharded.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from grpohub.policy.kernels import layer_probes, mixer_probes, patching
from grpohub.policy.kernels.catalog import NAMES, Kernels
from grpohub.policy.kernels.comparing import warn_of_fallback
from grpohub.policy.network import Network
from grpohub.policy.recurrent.interface import DeltaRuleSpec

_PROBES: dict[str, tuple[Callable[[Network], object], Callable[[Network, Any], None]]] = {
    "varlen_attention": (lambda network: network.attention_specs, mixer_probes.varlen_attention),
    "delta_rule": (
        lambda network: any(isinstance(spec, DeltaRuleSpec) for spec in network.state_specs),
        mixer_probes.delta_rule,
    ),
    "decode_attention": (lambda network: network.attention_specs, mixer_probes.decode_attention),
    "decode_recurrence": (lambda network: network.state_specs, mixer_probes.decode_recurrence),
    "decode_experts": (lambda network: patching.gated_experts(network.model), layer_probes.experts),
    "rms_norm": (lambda network: patching.rms_norms(network.model), layer_probes.rms_norm),
    "rotary": (lambda network: patching.rotary_layers(network.model), layer_probes.rotary),
    "swiglu": (lambda network: patching.swiglu_mlps(network.model), layer_probes.swiglu),
    "log_softmax": (lambda network: network.plain_head, layer_probes.log_softmax),
}
"""For each field of `Kernels`: whether a model has a use for it, and its probe."""


def probe_kernels(network: Network, offered: Kernels) -> Kernels:
    """The offered kernels that apply to this model and agree with the plain path."""
    passed = Kernels()
    for field, (applies, probe) in _PROBES.items():
        kernel = getattr(offered, field)
        if kernel is None or not applies(network):
            continue
        # A compiler or a driver can fail in any way.
        try:
            with torch.enable_grad():
                probe(network, kernel)
        except Exception as error:
            warn_of_fallback(NAMES[field], error)
        else:
            passed = replace(passed, **{field: kernel})
    return passed
