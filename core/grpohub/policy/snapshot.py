"""The sampler's own copy of a policy, which changes only at a hand-over."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from peft.tuners import lora
from torch import Tensor, nn

from grpohub.policy.network import Network
from grpohub.policy.policy import Weights

FEW_ROWS = range(4, 129)


class _DecodeLinear(nn.Linear):
    """A linear layer for the few rows of a decoding step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, False))

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if not input.is_cpu or len(rows) not in FEW_ROWS:
            return super().forward(input)
        # CPU libraries repack the right-hand matrix on every call, so it must be the small one.
        output = torch.mm(self.weight, rows.T).T.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


class Snapshot:
    """Shares the policy's frozen weights and copies the rest.

    In float32 an adapter is merged into the copy. In bfloat16 it stays apart, because merging
    would round small updates away.
    """

    def __init__(self, network: Network) -> None:
        self.version: int | None = None
        self._merged: dict[str, tuple[lora.Linear, _DecodeLinear]] = {}
        model = network.model
        # `deepcopy` takes whatever its memo holds for an object in place of copying it.
        memo: dict[int, object] = {id(p): p for p in model.parameters() if not p.requires_grad}
        if network.placement.dtype == torch.float32:
            for name, layer in _linear_layers(model):
                memo[id(layer)] = self._stand_in(name, layer, memo)
        self.network = replace(network, model=copy.deepcopy(model, memo))
        self._parameters = dict(self.network.model.named_parameters(remove_duplicate=False))

    def _stand_in(self, name: str, layer: nn.Module, memo: dict[int, object]) -> _DecodeLinear:
        if not isinstance(layer, lora.Linear):
            return _DecodeLinear(*copy.deepcopy((layer.weight, layer.bias), memo))  # type: ignore[arg-type]
        merged = _DecodeLinear(torch.empty_like(layer.weight), layer.bias)
        self._merged[name] = (layer, merged)
        return merged

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        tensors = dict(weights.tensors)
        for name, (layer, merged) in self._merged.items():
            down, up = (tensors.pop(f"{name}.lora_{half}.default.weight") for half in "AB")
            torch.addmm(layer.weight, up, down, alpha=layer.scaling["default"], out=merged.weight)
        for name, tensor in tensors.items():
            self._parameters[name].copy_(tensor)
        self.version = weights.version


def _linear_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Plain linear layers, and those with a plain LoRA adapter. Other adapters are left whole."""
    for name, child in module.named_children():
        if type(child) is nn.Linear or _is_plain_lora(child):
            yield prefix + name, child
        elif not isinstance(child, lora.LoraLayer):
            yield from _linear_layers(child, f"{prefix}{name}.")


def _is_plain_lora(layer: nn.Module) -> bool:
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not layer.lora_variant
        and sum(p.requires_grad for p in layer.parameters()) == 2
    )
