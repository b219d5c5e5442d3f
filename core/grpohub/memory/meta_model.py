"""Building a model on torch's meta device, where its tensors have shapes but no memory."""

import copy
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from grpohub.errors import UsageError, blame
from grpohub.model import multimodal
from grpohub.model.device import Placement
from grpohub.model.layers import repeated_layers
from grpohub.model.trainable import Lora, TrainableModel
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
        auto_class = multimodal.auto_class(config, source.adapter)
        # As in a run, a model that caps its attention scores cannot use torch's fused attention.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        with torch.device("meta"):
            return auto_class.from_config(
                config, trust_remote_code=False, attn_implementation="eager" if is_capped else None
            )
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"the config of model {source.base!r} could not be read: {cause[:300]}\nA plan takes a "
            "causal language model on the Hugging Face hub, a folder with its config.json, a run "
            "folder, or a model in `grpohub list`."
        ) from error


def as_trainable(
    base: Any, source: Source, dtype: torch.dtype, lora: Lora | None
) -> TrainableModel:
    """A copy of the meta model as the trainer's own code sets it up, with its adapter."""
    # Without `lora`, the trainer merges the source's adapter, which leaves the base's shapes.
    adapter = source.adapter if lora else None
    source = replace(
        source, factory=lambda: (copy.deepcopy(base), None), weights=None, adapter=adapter
    )
    placement = Placement(torch.device("cpu"), dtype)
    # The run logs what there is to say about the model when it loads the real one.
    with silenced("grpohub.model"), torch.device("meta"):
        return TrainableModel(source, placement, lora, needs_template=False, placed=False)


@contextmanager
def silenced(logger_name: str) -> Iterator[None]:
    """Hide Python's warnings, and the messages of this logger."""
    log = logging.getLogger(logger_name)
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def drop_repeated_layers(model: nn.Module) -> None:
    """Keep the first and the last layer of each kind. The last stands for the emptied rest.

    An early layer cannot stand for others. It may build what they share, such as a mask, and it
    saves nothing if no weight trains in it or before it.
    """
    kinds: dict[str, list[Any]] = defaultdict(list)
    for layer in repeated_layers(model):
        kinds[_kind(layer)].append(layer)
    for layers in kinds.values():
        for layer in layers[1:-1]:
            layers[-1].stands_for = stands_for(layers[-1]) + stands_for(layer)
            layer.stands_for = 0
            for name, _ in list(layer.named_children()):
                delattr(layer, name)


def stands_for(layer: nn.Module) -> int:
    """The number of the whole model's layers that this one is counted for."""
    return getattr(layer, "stands_for", 1)


def _kind(layer: nn.Module) -> str:
    """Layers are of one kind if they have the same weights and options, such as `is_sliding`."""
    shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
    attributes = (item for module in layer.modules() for item in vars(module).items())
    return repr([shapes, [item for item in attributes if isinstance(item[1], bool | str)]])
