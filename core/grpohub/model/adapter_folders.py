"""Loading all that an adapter's folder holds, and merging an adapter into its base."""

import copy
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper

from grpohub.errors import blame
from grpohub.model import deferred

_LORA_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB]|magnitude_vector(\.weight)?)$")
_INDEPENDENT_INITS = (True, False, "gaussian")
"""The values of `init_lora_weights` with which PEFT does not change the base as it loads."""


def load_adapter(model: Any, folder: Path) -> tuple[Any, bool]:
    """PEFT's wrapper around the model, and whether the folder replaced its frozen embeddings."""
    with blame(f"the adapter in {folder} could not be loaded"):
        saved = peft.load_peft_weights(str(folder), device="cpu")
        deferred.load(_changed_by_loading(model, folder, saved))
        rows = _saved_embedding_rows(model, saved)
        del saved
        if rows is not None and rows != model.get_input_embeddings().num_embeddings:
            head = model.get_output_embeddings()
            deferred.load(head.parameters() if head else ())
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
        return _merge(adapter)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for layer in ends:
        if isinstance(layer, LoraLayer):
            # Merging into a shared weight would also change the other end.
            base = layer.get_base_layer()
            base.weight = deferred.copy_of(base.weight)
    model = _merge(adapter)
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = embeddings.weight is head.weight
    if is_tied or torch.equal(deferred.values(embeddings.weight), deferred.values(head.weight)):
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
            weight = deferred.values(_adapted_weight(layer))
            update = layer.get_delta_weight("default")
            kept = (weight + update).to(dtype).float() - weight.to(dtype).float()
            squared_error += float((kept - update).square().sum())
            squared_update += float(update.square().sum())
    return (squared_error / squared_update) ** 0.5 if squared_update else 0.0


def _merge(adapter: Any) -> Any:
    """Like PEFT's `merge_and_unload`, but a deferred weight gets its update when it is read."""
    for layer in adapter.modules():
        if isinstance(layer, LoraLayer) and (base := deferred.reader_of(_adapted_weight(layer))):
            deferred.set_reader(_adapted_weight(layer), functools.partial(_merged, layer, base))
            layer.merge = lambda *arguments, **options: None
    return adapter.merge_and_unload()


def _merged(layer: Any, base: deferred.Reader, rows: slice) -> torch.Tensor:
    weight = torch.nn.Parameter(base(deferred.ALL_ROWS), requires_grad=False)
    # `deepcopy` takes what its memo holds for an object in place of copying it.
    memo = {id(p): p for p in layer.parameters()} | {id(_adapted_weight(layer)): weight}
    with torch.no_grad():
        type(layer).merge(copy.deepcopy(layer, memo))
    return weight.detach()[rows].contiguous()


def _adapted_weight(layer: Any) -> torch.Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.weight


def _changed_by_loading(model: Any, folder: Path, keys: Iterable[str]) -> Iterable[torch.Tensor]:
    """The base's weights that PEFT may need or overwrite when it loads an adapter of these keys."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    if getattr(config, "init_lora_weights", None) not in _INDEPENDENT_INITS:
        yield from model.parameters()
    modules = dict(model.named_modules())
    for key in keys:
        if not _LORA_FACTOR.search(key):
            name = key.removeprefix("base_model.model.")
            while name not in modules:
                name = name.rpartition(".")[0]
            yield from modules[name].parameters()


def _saved_embedding_rows(model: Any, saved: dict[str, torch.Tensor]) -> int | None:
    tables = [
        name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Embedding)
    ]
    for name in tables:
        for key in (
            f"base_model.model.{name}.weight",
            f"base_model.model.{name}.base_layer.weight",
        ):
            if key in saved and model.get_submodule(name) is model.get_input_embeddings():
                return len(saved[key])
    return None
