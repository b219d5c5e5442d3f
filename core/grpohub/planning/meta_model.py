"""Building a model on torch's meta device, where its tensors have shapes but no memory."""

from typing import Any

import torch
import transformers

from grpohub.api.errors import UsageError, blame
from grpohub.policy.source import Source


def build_meta_model(source: Source, with_images: bool = False) -> Any:
    """The source's base model without weights. Of a model on the hub, only the config is read."""
    if source.factory is not None:
        with (
            blame(f"model {source.base!r} cannot be planned, as it does not build without weights"),
            torch.device("meta"),
        ):
            return source.factory()[0]
    try:
        config = transformers.AutoConfig.from_pretrained(source.base, trust_remote_code=False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class: Any = transformers.AutoModelForImageTextToText
        if not with_images and (is_causal or not config.sub_configs):
            auto_class = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=False)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"the config of model {source.base!r} could not be read: {cause[:300]}\nA plan takes a "
            "causal language model on the Hugging Face hub, a folder with its config.json, a run "
            "folder, or a model in `grpohub list`."
        ) from error
