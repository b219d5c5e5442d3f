"""A source as one plain transformers model, in the dtype that it is exported in."""

import logging
from typing import Any

import torch

from grpohub.errors import UsageError
from grpohub.model import deferred
from grpohub.model.adapter_folders import load_adapter, merge_adapter, merge_error
from grpohub.model.loading import cast_weights, load_base, load_config
from grpohub.model.preprocessing import Preprocessor
from grpohub.model.quantization import stored_quantization
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)

MAX_MERGE_ERROR = 0.1
"""The relative error of a merged LoRA update above which the user is warned."""


def load_merged(source: Source, dtype_name: str) -> tuple[Any, Preprocessor]:
    """Merge in float32, and round once at the end. The matrices are deferred.

    An adapter that was trained on quantised weights is merged into their dequantised values.
    The original weights would give other logits.
    """
    dtype = getattr(torch, dtype_name)
    model, preprocessor = load_base(
        source, torch.float32, needs_template=False, dequantized=True, defers=True
    )
    if not type(model).__module__.startswith("transformers.models."):
        raise UsageError(
            f"{type(model).__name__} is a plugin's own architecture, which transformers and vLLM "
            "cannot load; use the run itself as --model."
        )
    if source.adapter is not None:
        adapter, _ = load_adapter(model, source.adapter)
        if dtype != torch.float32 and (error := merge_error(adapter, dtype)) > MAX_MERGE_ERROR:
            log.warning(
                "%s rounds much of the LoRA update away: the merged update is off by %.0f%% of "
                "its norm. Evaluate the export, or use --dtype float32.",
                dtype_name,
                100 * error,
            )
        model = merge_adapter(adapter)
    _check_range(model, dtype)
    cast_weights(model, dtype)
    return model, preprocessor


def published_dtype(name: str) -> str:
    """The name of the dtype in this model's config."""
    config = load_config(name)
    dtype = config.dtype or config.get_text_config().dtype
    if dtype is None:
        return "bfloat16" if stored_quantization(config) else "float32"
    return str(dtype).removeprefix("torch.")


def _check_range(model: Any, dtype: torch.dtype) -> None:
    if dtype != torch.float16:
        return
    limit = torch.finfo(dtype).max
    for name, parameter in model.named_parameters():
        if (deferred.values(parameter).abs() > limit).any():
            raise UsageError(f"the weight {name} is too large for float16; use --dtype bfloat16.")
