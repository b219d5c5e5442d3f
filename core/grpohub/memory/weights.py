"""The bytes of the weights, and of all that is kept once for each weight."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpohub.memory.hardware import FLOAT32
from grpohub.memory.meta_model import stands_for
from grpohub.model.adapters import is_plain_lora
from grpohub.model.layers import repeated_layers
from grpohub.model.matmul import MIN_FLOAT16_ELEMENTS
from grpohub.model.multimodal import is_within, tower_parameters, towers
from grpohub.model.precision import compute_dtypes
from grpohub.model.trainable import TrainableModel

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
"""4 bits a weight, an 8-bit scale for each 64 weights, and a float32 one for each 256 scales."""


@dataclass(frozen=True)
class WeightBytes:
    frozen: float
    towers: float
    """The part of `frozen` that FSDP leaves whole on every rank."""
    trainable: float
    """The gradients take as much."""
    optimizer: float
    inference_copy: float
    """One copy of the trainable weights, in the dtypes that the forward pass uses."""
    autocast_copies: float
    """The trainable matrices as autocast rounds them, which last until the backward pass."""
    untied_head: float
    """The sampler's rounded copy of a head that is tied to trainable embeddings."""
    packed: float
    """The copies of the linear layers that the local sampler makes on a CPU in float32."""
    dequantized: float
    """The largest NF4 layer, which is dequantized for its matmul."""
    head_trains: bool


def weight_bytes(trained: TrainableModel, is_nf4: bool, uses_muon: bool) -> WeightBytes:
    """Counts the parameters of a policy whose repeated layers may have been dropped."""
    model = trained.model
    compute = trained.placement.dtype.itemsize
    repeats: dict[Tensor, int] = {
        p: stands_for(layer) for layer in repeated_layers(model) for p in layer.parameters()
    }

    def elements(parameters: Iterable[Tensor]) -> int:
        return sum(repeats.get(p, 1) * p.numel() for p in parameters)

    trainable = trained.trainable
    dtypes = compute_dtypes(model, trained.placement.dtype)
    rounded = elements(p for name, p in trainable.items() if dtypes[name] != p.dtype)
    in_float32 = elements(trainable.values()) - rounded
    # AdamW keeps two values for a weight, and Muon one.
    states = 2 * (rounded + in_float32) - (elements(trained.matrices) if uses_muon else 0)
    head = model.get_output_embeddings()
    head_weights = set(head.parameters() if head else ())
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tied_head = elements(p for p in head_weights & tables if p.requires_grad)
    linear = _linear_weights(model) - head_weights
    quantized = {weight for weight in linear if is_nf4 and not weight.requires_grad}
    unquantized = [p for p in model.parameters() if not (p.requires_grad or p in quantized)]
    unquantized_bytes = sum(p.itemsize * elements([p]) for p in unquantized)
    # The sampler stores a large adapted layer in float16, and any other in float32.
    adapted = {layer.weight for layer in model.modules() if is_plain_lora(layer)}
    halved = {weight for weight in adapted - quantized if weight.numel() >= MIN_FLOAT16_ELEMENTS}
    packed = (linear - quantized - halved) | head_weights
    return WeightBytes(
        frozen=NF4_BYTES * elements(quantized) + unquantized_bytes,
        towers=sum(parameter.nbytes for parameter in tower_parameters(model)),
        trainable=FLOAT32 * (rounded + in_float32),
        optimizer=FLOAT32 * states,
        inference_copy=compute * rounded + FLOAT32 * in_float32,
        autocast_copies=compute * rounded,
        untied_head=0 if compute == FLOAT32 else compute * tied_head,
        packed=FLOAT32 * elements(packed) + 2 * elements(halved),
        dequantized=compute * max((weight.numel() for weight in quantized), default=0),
        head_trains=any(weight.requires_grad for weight in head_weights),
    )


def _linear_weights(model: nn.Module) -> set[Tensor]:
    """The matrices of the language model's own linear layers."""
    outside = towers(model)
    return {
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and ".lora_" not in name
        and not is_within(name, outside)
    }
