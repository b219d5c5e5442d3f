"""The sampler's own copy of the model, which changes only at a weight sync."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from grpohub.model import matmul
from grpohub.model.adapters import is_plain_lora, merged_weight, with_adapter_output
from grpohub.model.fused_projections import fuse_projections, projection_groups
from grpohub.model.kernels.probes import try_patch
from grpohub.model.network import Network
from grpohub.model.precision import compute_dtypes
from grpohub.types.sampling import Weights

FUSED_PROJECTIONS = "fused projections"


class Snapshot:
    """Shares the trainer's frozen weights and copies the rest.

    On a CPU in float32, each linear layer gets a faster matmul. A large frozen one under an
    adapter is stored once in float16, if that is lossless. Any other is merged with its adapter
    and prepacked for each version.
    Nothing is merged in bfloat16, where small updates would round away, or for the paged decode
    kernel, whose CUDA graphs hold the addresses of the weights. There, projections are fused.
    """

    def __init__(self, network: Network, packs: bool = True) -> None:
        """Without `packs`, a CPU keeps its plain matmuls, and so needs no copies for them."""
        self.version: int | None = None
        model = _copy_for_inference(network.model, network.placement.dtype)
        self.network = replace(network, model=model)
        self._parameters = {name: [parameter] for name, parameter in model.named_parameters()}
        is_float32 = network.placement.dtype == torch.float32
        if not is_float32:
            self._untie_trained_head()
        is_paged = network.kernels.decode_attention is not None
        can_merge = is_float32 and network.placement.device.type != "cuda" and not is_paged
        self.fast_paths: list[str] = []
        groups = [] if can_merge else projection_groups(self.network.language_model)
        if groups and try_patch(self.network, FUSED_PROJECTIONS, lambda: fuse_projections(groups)):
            self.fast_paths.append(FUSED_PROJECTIONS)
        layers = _linear_layers(self.network.language_model) if can_merge and packs else ()
        self._layers = [layer for layer in layers if not _use_float16_weight(layer)]
        self._replaced: dict[Any, Callable[..., Tensor]] = {}

    def _untie_trained_head(self) -> None:
        """Autocast would otherwise round the float32 embedding table anew for every token."""
        head = self.network.model.get_output_embeddings() if self.network.body_output else None
        dtype = self.network.placement.dtype
        if type(head) is not nn.Linear or head.weight.dtype == dtype:
            return
        copies = next(
            parameters for parameters in self._parameters.values() if parameters[0] is head.weight
        )
        head.weight = nn.Parameter(head.weight.detach().to(dtype))
        copies.append(head.weight)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.release()
        for name, tensor in weights.tensors.items():
            for parameter in self._parameters[name]:
                parameter.copy_(tensor)
        self.version = weights.version

    @torch.no_grad()
    def prepare(self) -> None:
        """Give each linear layer a faster `forward`, which costs a copy of its weight."""
        for layer in self._layers:
            if layer not in self._replaced:
                weight = merged_weight(layer) if is_plain_lora(layer) else layer.weight
                self._replaced[layer] = layer.forward
                layer.forward = matmul.packed(weight, layer.bias)

    def release(self) -> None:
        """Free the weight copies that `prepare` made."""
        while self._replaced:
            layer, forward = self._replaced.popitem()
            layer.forward = forward


def _use_float16_weight(layer: Any) -> bool:
    if not is_plain_lora(layer) or layer.weight.numel() < matmul.MIN_FLOAT16_ELEMENTS:
        return False
    if any(tensor is not None and tensor.requires_grad for tensor in (layer.weight, layer.bias)):
        return False
    if not (base_forward := matmul.from_float16(layer.weight, layer.bias)):
        return False
    layer.forward = with_adapter_output(layer, base_forward)
    return True


def _copy_for_inference(model: nn.Module, dtype: torch.dtype) -> Any:
    """Shares the frozen weights, and copies each trainable one straight into its compute dtype."""
    dtypes = compute_dtypes(model, dtype)
    # `deepcopy` takes what its memo holds for an object in place of copying it.
    memo = {
        id(p): nn.Parameter(p.detach().to(dtypes[name], copy=True)) if p.requires_grad else p
        for name, p in model.named_parameters()
    }
    return copy.deepcopy(model, memo)


def _linear_layers(module: nn.Module) -> Iterator[Any]:
    """Plain linear layers, and those with a plain LoRA adapter. Other adapters are left whole."""
    for child in module.children():
        if type(child) is nn.Linear or is_plain_lora(child):
            yield child
        elif not isinstance(child, lora.LoraLayer):
            yield from _linear_layers(child)
