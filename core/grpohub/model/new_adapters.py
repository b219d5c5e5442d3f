"""Adding a new LoRA adapter to a model."""

import logging
import re
import warnings
from collections.abc import Sequence
from typing import Any

import peft
import torch

from grpohub.errors import UsageError, blame
from grpohub.model.loading import seeded
from grpohub.model.multimodal import is_within, towers

log = logging.getLogger(__name__)


def with_new_adapter(
    model: Any, rank: int, alpha: float, targets: str | Sequence[str], seed: int
) -> Any:
    """Put the adapter's layers into `model`, and return PEFT's wrapper around it."""
    if targets != "all-linear":
        targets = _checked_targets(model, targets)
    if targets == "all-linear" and model.dtype == torch.bfloat16 and has_fused_experts(model):
        log.info("In bfloat16, LoRA adapts this mixture of experts' attention layers only.")
        linear = (n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
        targets = [name for name in linear if "attn" in name or "attention" in name]
    task = "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None
    # PEFT declares alpha as an integer, so a whole number is saved as one.
    alpha = int(alpha) if alpha == int(alpha) else alpha
    excluded = "|".join(rf"{re.escape(name)}(\..*)?" for name in towers(model))
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=targets,
        exclude_modules=excluded or None,
        task_type=task,
    )
    with blame("LoRA does not fit this model"), seeded(seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it by itself
        return peft.get_peft_model(model, config)


def has_fused_experts(model: Any) -> bool:
    """Whether experts are 3-D weights. PEFT merges into those, and bfloat16 rounds that away."""
    return any(p.ndim == 3 and "experts" in name for name, p in model.named_parameters())


def _checked_targets(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The LoRA targets, if all exist. PEFT accepts a misspelt one as long as another matches."""
    excluded = towers(model)
    modules = {name: m for name, m in model.named_modules() if not is_within(name, excluded)}
    targets = [targets] if isinstance(targets, str) else list(targets)
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            layers = (n for n, m in modules.items() if isinstance(m, torch.nn.Linear))
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            owner = "language model" if excluded else "model"
            raise UsageError(
                f"setting 'lora.targets': the {owner} has no {target!r}; it has {known}."
            )
    return targets
