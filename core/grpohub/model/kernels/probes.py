"""Comparing each fast kernel with the plain path, on the device, before a run relies on it.

The probes run single operations on random inputs, which allows a tight tolerance and long
sequences. Then the whole model runs with those that passed, as it may use them in other ways.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from grpohub.model.kernel_catalog import LAYER_KERNELS, NAMES, Kernels
from grpohub.model.kernels import layer_probes, mixer_probes, patching
from grpohub.model.kernels.comparing import require_close, warn_of_fallback
from grpohub.model.network import Network
from grpohub.model.probe import LOGITS_TOLERANCE
from grpohub.model.recurrent.interface import DeltaRuleSpec

_PROBES: dict[str, tuple[Callable[[Network], object], Callable[[Network, Any], None]]] = {
    "varlen_attention": (lambda network: network.attention_specs, mixer_probes.varlen_attention),
    "delta_rule": (
        lambda network: any(isinstance(spec, DeltaRuleSpec) for spec in network.state_specs),
        mixer_probes.delta_rule,
    ),
    "decode_attention": (lambda network: network.attention_specs, mixer_probes.decode_attention),
    "decode_recurrence": (lambda network: network.state_specs, mixer_probes.decode_recurrence),
    "decode_experts": (
        lambda network: patching.gated_experts(network.language_model),
        layer_probes.experts,
    ),
    "rms_norm": (lambda network: patching.rms_norms(network.language_model), layer_probes.rms_norm),
    "rotary": (lambda network: patching.rotary_layers(network.language_model), layer_probes.rotary),
    "swiglu": (lambda network: patching.swiglu_mlps(network.language_model), layer_probes.swiglu),
    "log_softmax": (lambda network: network.plain_head, layer_probes.log_softmax),
}
"""For each field of `Kernels`: whether a model has a use for it, and its probe."""


@torch.no_grad()
def with_kernels(network: Network, offered: Kernels) -> Network:
    """The network with those of the offered kernels that pass. Its model's layers are patched."""
    # Under FSDP every rank must run the model, even one on which no kernel has passed.
    if offered == Kernels():
        return network
    kernels = _probe_each(network, offered)
    in_layers = (*LAYER_KERNELS, "delta_rule", "decode_experts")
    names = ", ".join(kernels.names(*in_layers))
    if not try_patch(
        network, names, lambda: patching.patch_layers(network.language_model, kernels)
    ):
        kernels = replace(kernels, **dict.fromkeys(in_layers))
    return replace(network, kernels=kernels)


@torch.no_grad()
def try_patch(network: Network, fast_path: str, patch: Callable[[], None]) -> bool:
    """Let `patch` replace layers' `forward`, and undo that if the model's output changes.

    Returns whether the patch stays.
    """
    ids = torch.arange(8, device=network.placement.device)[None]
    expected = network.states(ids)
    forwards = {module: vars(module).get("forward") for module in network.model.modules()}
    patch()
    # Third-party model code may call its layers in any way, or need contiguous outputs.
    try:
        require_close(network.states(ids), expected, LOGITS_TOLERANCE[network.placement.dtype])
    except Exception as error:
        warn_of_fallback(fast_path, error)
        for module, forward in forwards.items():
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward
        return False
    return True


def _probe_each(network: Network, offered: Kernels) -> Kernels:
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
