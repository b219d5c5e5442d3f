"""Loading all that an adapter's folder holds, and merging an adapter into its base."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper

from grpohub.errors import blame


def load_adapter(model: Any, folder: Path) -> tuple[Any, bool]:
    """PEFT's wrapper around the model, and whether the folder replaced its frozen embeddings."""
    with blame(f"the adapter in {folder} could not be loaded"):
        rows = _saved_embedding_rows(model, folder)
        if rows is not None and rows != model.get_input_embeddings().num_embeddings:
            # The adapter was trained with added tokens. Its own rows overwrite these.
            model.resize_token_embeddings(rows, mean_resizing=False)
        # PEFT would read the file onto the first GPU, even on another rank or for a memory plan.
        adapter = peft.PeftModel.from_pretrained(
            model, str(folder), is_trainable=True, torch_device="cpu"
        )
    if rows is None:
        return adapter, False
    # PEFT saves embeddings that train by itself.
    return adapter, not isinstance(model.get_input_embeddings(), ModulesToSaveWrapper)


def merge_adapter(adapter: Any) -> Any:
    """The plain model with the adapter's outputs. A tied head stays tied only if it can."""
    model = adapter.get_base_model()
    configs = (model.config, model.config.get_text_config())
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return adapter.merge_and_unload()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for layer in ends:
        if isinstance(layer, LoraLayer):
            # Merging into a shared weight would also change the other end.
            base = layer.get_base_layer()
            base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)
    model = adapter.merge_and_unload()
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
    else:
        for config in configs:
            config.tie_word_embeddings = False
    return model


@torch.no_grad()
def merge_error(adapter: Any, dtype: torch.dtype) -> float:
    """The relative error of a LoRA update after it is merged into weights of this dtype."""
    squared_error = 0.0
    squared_update = 0.0
    for layer in adapter.modules():
        if isinstance(layer, LoraLayer):
            weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.weight
            update = layer.get_delta_weight("default")
            kept = (weight + update).to(dtype).float() - weight.to(dtype).float()
            squared_error += float((kept - update).square().sum())
            squared_update += float(update.square().sum())
    return (squared_error / squared_update) ** 0.5 if squared_update else 0.0


def _saved_embedding_rows(model: Any, folder: Path) -> int | None:
    tables = [
        name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Embedding)
    ]
    saved = peft.load_peft_weights(str(folder), device="cpu")
    for name in tables:
        for key in (
            f"base_model.model.{name}.weight",
            f"base_model.model.{name}.base_layer.weight",
        ):
            if key in saved and model.get_submodule(name) is model.get_input_embeddings():
                return len(saved[key])
    return None
