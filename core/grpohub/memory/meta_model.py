"""Building a model on torch's meta device, where its tensors have shapes but no memory."""

from typing import Any

import torch
import transformers

from grpohub.errors import UsageError, blame
from grpohub.types.model_source import Source


def build_meta_model(source: Source) -> Any:
    """The source's base model without weights. Of a model on the hub, only the config is read."""
    if source.factory is not None:
        with (
            blame(f"model {source.base!r} cannot be planned, as it does not build without weights"),
            torch.device("meta"),
        ):
            return source.factory()[0]
    try:
        config = transformers.AutoConfig.from_pretrained(source.base, trust_remote_code=False)
        with torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=False)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"the config of model {source.base!r} could not be read: {cause[:300]}\nA plan takes a "
            "causal language model on the Hugging Face hub, a folder with its config.json, a run "
            "folder, or a model in `grpohub list`."
        ) from error


def _auto_class(config: Any) -> Any:
    """The class that holds the whole checkpoint, with any vision or audio tower."""
    has_language_model = config.get_text_config() is not config
    if not (
        has_language_model and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText
