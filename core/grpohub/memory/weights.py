"""The bytes of the weights, and of all that is kept once for each weight."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.memory.hardware import FLOAT32, Hardware
from grpohub.memory.model_shape import ModelShape, Weight
from grpohub.model.matmul import MIN_FLOAT16_ELEMENTS

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
"""4 bits a weight, an 8-bit scale for each 64 weights, and a float32 one for each 256 scales."""


@dataclass(frozen=True)
class SavedAdapter:
    """What an adapter's folder trains besides that which the LoRA settings say."""

    whole_modules: Sequence[str] = ()
    ranks: Mapping[str, int] = field(default_factory=dict)
    target_pattern: str | None = None
    target_parameters: Sequence[str] = ()

    @classmethod
    def read(cls, folder: Path) -> "SavedAdapter":
        config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
        targets = config.get("target_modules")
        return cls(
            whole_modules=config.get("modules_to_save") or (),
            ranks=config.get("rank_pattern") or {},
            target_pattern=targets if isinstance(targets, str) else None,
            target_parameters=config.get("target_parameters") or (),
        )


@dataclass(frozen=True)
class WeightBytes:
    frozen: float
    trainable: float
    gradients: float
    optimizer: float
    inference_copy: float
    """One copy of the trainable weights, in the dtypes that the forward pass uses."""
    autocast_copies: float
    """The trainable matrices as autocast rounds them, which last until the backward pass."""
    merged_experts: float
    """The experts with their adapter added, which PEFT computes in each forward pass."""
    packed: float
    """The copies of the linear layers that the local sampler makes on a CPU in float32."""
    dequantized: float
    """The largest NF4 layer, which is dequantized for its matmul."""
    head_trains: bool


def weight_bytes(
    model: ModelShape, settings: Settings, hardware: Hardware, saved: SavedAdapter | None
) -> WeightBytes:
    compute = hardware.compute_bytes
    is_nf4 = settings.quantization == "nf4" or model.quantization == "bitsandbytes"
    adapted: list[Weight] = []
    if settings.lora.rank:
        adapted = _adapted_weights(model, settings, compute, saved)
        saved = saved or SavedAdapter()
        whole = [w for w in _with_head(model) if _is_in(w.module, saved.whole_modules)]
        adapters = {w: _adapter_elements(w, settings.lora.rank, saved) for w in adapted}
        quantized = sum(w.elements for w in model.weights if is_nf4 and w.is_linear and w.is_text)
        frozen = NF4_BYTES * quantized + compute * (model.parameters - quantized)
    else:
        whole = [weight for weight in model.weights if weight.is_text]
        adapters = {}
        # A vision tower is loaded in float32 with the rest, and does not train.
        frozen = FLOAT32 * sum(w.elements for w in model.weights if not w.is_text)

    in_adapters = sum(adapters.values())
    trainable = in_adapters + sum(w.elements for w in whole)
    under_muon = 0
    if settings.optimizer.name == "muon":
        under_muon += sum(count for w, count in adapters.items() if not w.is_vocabulary)
        matrices = (w for w in whole if len(w.shape) == 2 and not w.is_vocabulary)
        under_muon += sum(w.elements for w in matrices)
    untied_head = model.head is not None and model.head in whole and not model.is_tied
    autocast = in_adapters + sum(w.elements for w in whole if w.is_linear)
    rounded = autocast + untied_head * model.head_elements
    largest_linear = max((w.elements for w in model.weights if w.is_linear), default=0)
    return WeightBytes(
        frozen=frozen,
        trainable=FLOAT32 * trainable,
        gradients=FLOAT32 * trainable,
        optimizer=FLOAT32 * (2 * trainable - under_muon),
        inference_copy=compute * rounded + FLOAT32 * (trainable - rounded),
        autocast_copies=0 if compute == FLOAT32 else compute * autocast,
        merged_experts=compute * sum(w.elements for w in adapted if w.is_experts),
        packed=_packed_bytes(model, adapted, is_nf4) if hardware.packs_weights else 0,
        dequantized=is_nf4 * compute * largest_linear,
        head_trains=not settings.lora.rank or model.head in (*whole, *adapted),
    )


def _adapted_weights(
    model: ModelShape, settings: Settings, compute_bytes: int, saved: SavedAdapter | None
) -> list[Weight]:
    """The weights that get an adapter, chosen as the trainer and PEFT choose them."""
    targets = settings.lora.targets
    weights = [weight for weight in _with_head(model) if weight.is_text]
    if targets == "all-linear":
        linear = [weight for weight in weights if weight.is_linear]
        experts = [weight for weight in weights if weight.is_experts]
        if experts and compute_bytes != FLOAT32:
            return [w for w in linear if "attn" in w.name or "attention" in w.name]
        # PEFT adapts the experts and routers that were linear layers before transformers 5.
        routers = [w for w in weights if not w.is_linear and w.name.endswith(".gate.weight")]
        return linear + routers + (experts if routers else [])
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    experts = [w for w in weights if saved and _is_in(w.name, saved.target_parameters)]
    if saved and saved.target_pattern:
        return experts + [w for w in matrices if re.fullmatch(saved.target_pattern, w.module)]
    names = [targets] if isinstance(targets, str) else targets
    for name in names:
        # PEFT lets a saved adapter list layers that its base lacks.
        if not (saved or any(_is_in(weight.module, [name]) for weight in weights)):
            known = ", ".join(sorted({w.module.rpartition(".")[2] for w in weights if w.is_linear}))
            raise UsageError(f"setting 'lora.targets': the model has no {name!r}; it has {known}.")
    return experts + [weight for weight in matrices if _is_in(weight.module, names)]


def _adapter_elements(weight: Weight, rank: int, saved: SavedAdapter) -> int:
    name = weight.name if weight.is_experts else weight.module
    if weight.is_experts and name.endswith("gate_up_proj") and not saved.target_parameters:
        # Each of the two fused projections gets the whole rank.
        rank *= 2
    for pattern, pattern_rank in saved.ranks.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            rank = pattern_rank
            break
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    return experts * rank * sum(weight.shape[-2:])


def _packed_bytes(model: ModelShape, adapted: Sequence[Weight], is_nf4: bool) -> int:
    """What `Snapshot` adds: a large adapted layer in float16, and any other in float32."""
    halved = {w.name for w in adapted if w.elements >= MIN_FLOAT16_ELEMENTS}
    linear = [] if is_nf4 else [weight for weight in model.weights if weight.is_linear]
    layers = sum(w.elements * (2 if w.name in halved else FLOAT32) for w in linear)
    return layers + FLOAT32 * model.head_elements


def _with_head(model: ModelShape) -> list[Weight]:
    return [*model.weights, model.head] if model.head and model.is_tied else list(model.weights)


def _is_in(name: str, suffixes: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)
