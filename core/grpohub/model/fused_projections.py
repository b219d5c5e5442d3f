"""Running the projections that read one input, such as q, k and v, as one matmul in the sampler.

A decode step is bound by the number of its kernels. With LoRA, each projection takes four of them,
and a fused group takes three in all.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from grpohub.model.adapters import is_plain_lora, lora_factors

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
    ("w1", "w3"),
)
"""The names under which transformers' layers have projections of one input."""


class FusedProjections:
    """Linear layers with one input. The first to be called computes the outputs of all.

    Their parameters become views of the joined matrices. So a frozen weight, which the trainer
    shares, is still stored once, and a weight sync that copies in place reaches the matrices.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._sizes = [layer.out_features for layer in layers]
        self._weight = _joined([layer.weight for layer in layers])
        self._bias = None if layers[0].bias is None else _joined([x.bias for x in layers])
        self._adapter = _joined_adapters(layers)
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._input = x
            self._outputs = dict(enumerate(self._project(x).split(self._sizes, -1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output

    def _project(self, x: Tensor) -> Tensor:
        if self._adapter is None:
            return linear(x, self._weight, self._bias)
        down, up, scale = self._adapter
        rows = x.reshape(-1, x.shape[-1]).to(self._weight.dtype)
        low_rank = rows.new_empty(len(rows), len(down)).addmm_(rows, down.T, beta=0, alpha=scale)
        # As in the trainer, the large matmul adds to the adapter's output. Added to a rounded
        # result, a small update would be lost.
        output = linear(low_rank, up, self._bias).addmm_(rows, self._weight.T)
        return output.view(*x.shape[:-1], -1)


@torch.no_grad()
def fuse_projections(groups: Sequence[Sequence[Any]]) -> None:
    """Fuse each of the `projection_groups` of a model that needs no gradients."""
    for layers in groups:
        fused = FusedProjections(layers)
        for index, layer in enumerate(layers):
            layer.forward = functools.partial(fused.forward, index)


def projection_groups(model: nn.Module) -> list[list[Any]]:
    """The siblings that can be joined, and each other adapted layer by itself."""
    groups = []
    for parent in model.modules():
        children: dict[str, Any] = {
            name: child
            for name, child in parent.named_children()
            if type(child) is nn.Linear or is_plain_lora(child)
        }
        for names in SIBLINGS:
            present = [name for name in names if name in children]
            if len(present) > 1 and _can_join([children[name] for name in present]):
                groups.append([children.pop(name) for name in present])
        groups += [[child] for child in children.values() if is_plain_lora(child)]
    return groups


def _can_join(layers: Sequence[Any]) -> bool:
    kinds = {(layer.in_features, layer.weight.dtype, layer.bias is None) for layer in layers}
    scales = {lora_factors(layer)[2] for layer in layers if is_plain_lora(layer)}
    return len(kinds) == 1 and len(scales) <= 1


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0].detach()
    joined = torch.cat(list(parameters))
    for parameter, part in zip(parameters, joined.split(list(map(len, parameters))), strict=True):
        parameter.data = part
    return joined


def _joined_adapters(layers: Sequence[Any]) -> tuple[Tensor, Tensor, float] | None:
    """The adapters as one: their A matrices stacked, and their B matrices along a diagonal."""
    factors = {layer: lora_factors(layer) for layer in layers if is_plain_lora(layer)}
    if not factors:
        return None
    downs, _, scales = zip(*factors.values(), strict=True)
    down = _joined(downs)
    sizes = [layer.out_features for layer in layers]
    ranks = [len(factors[layer][0]) if layer in factors else 0 for layer in layers]
    up = down.new_zeros(sum(sizes), sum(ranks))
    for index, (layer, rows) in enumerate(zip(layers, up.split(sizes), strict=True)):
        if layer in factors:
            parameter = factors[layer][1]
            parameter.data = rows.split(ranks, 1)[index].copy_(parameter)
    return down, up, scales[0]
