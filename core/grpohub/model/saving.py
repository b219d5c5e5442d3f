"""Writing a model's folder as transformers' `save_pretrained` does, but one tensor at a time."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from grpohub.model import deferred
from grpohub.model.tensor_files import LazyTensors, shapes_of, write_tensors

MAX_FILE_BYTES = 50 * 10**9
"""A larger model is split into several files, as transformers does it."""


def model_tensors(model: Any, parameters: Mapping[str, Tensor]) -> LazyTensors:
    """The model's state dict, with the values of `parameters` in place of its own."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    # A tied parameter has several names, and is given under the first.
    given = {
        name: first
        for name, tensor in state.items()
        if (first := first_names.get(id(tensor), name)) in parameters
    }
    shapes = shapes_of(parameters)
    return LazyTensors(
        state | {name: shapes[first] for name, first in given.items()},
        lambda name: parameters[given[name]] if name in given else deferred.values(state[name]),
    )


def save_pretrained(
    model: Any, folder: Path, tensors: Mapping[str, Tensor], untied: bool = False
) -> None:
    """Write `model_tensors` under the names that the model's checkpoint had, and the configs.

    With `untied`, a tied tensor is written under both its names.
    """
    model.save_pretrained(folder, state_dict={})
    ignored = model._keys_to_ignore_on_save or ()
    shapes = {name: like for name, like in shapes_of(tensors).items() if name not in ignored}
    if not untied:
        shapes = remove_tied_weights_from_state_dict(shapes, model)
    stored = _as_stored(model, LazyTensors(shapes, tensors.__getitem__))
    split = huggingface_hub.split_state_dict_into_shards_factory(
        stored.shapes,
        get_storage_size=lambda like: like.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for file, keys in split.filename_to_tensors.items():
        part = LazyTensors({key: stored.shapes[key] for key in keys}, stored.__getitem__)
        write_tensors(folder / file, part)
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")


def save_plugin_model(model: Any, folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `model_tensors` under the model's own names, each tied one once, and the config."""
    model.config.save_pretrained(folder)
    state = model.state_dict(keep_vars=True)
    # Of a tied tensor's names, the first in the alphabet is kept, as safetensors does it.
    names = {id(state[name]): name for name in sorted(state, reverse=True)}
    shapes = shapes_of(tensors)
    kept = LazyTensors({name: shapes[name] for name in names.values()}, tensors.__getitem__)
    write_tensors(folder / "model.safetensors", kept)


def _as_stored(model: Any, tensors: LazyTensors) -> LazyTensors:
    """The tensors with transformers' conversions undone, such as that of experts into one."""
    shapes: dict[str, Tensor] = {}
    group_of: dict[str, list[str]] = {}
    for group in _conversion_groups(model, tensors):
        keys = conversions.revert_weight_conversion(model, {n: tensors.shapes[n] for n in group})
        shapes |= keys
        group_of |= dict.fromkeys(keys, group)
    ready: dict[str, Tensor] = {}

    def fetch(key: str) -> Tensor:
        # What else comes of a conversion waits for its turn, which is near in the names' order.
        if key not in ready:
            group = {name: tensors[name] for name in group_of[key]}
            ready.update(conversions.revert_weight_conversion(model, group))
        return ready.pop(key)

    return LazyTensors(shapes, fetch)


def _conversion_groups(model: Any, tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of the tensors that are converted together. Most are alone."""
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        used = get_model_conversion_mapping(model, add_legacy=False)
    converters = [
        transform.reverse_transform()
        for transform in reversed(used)
        if isinstance(transform, conversions.WeightConverter)
    ]
    groups = defaultdict(list)
    for name in sorted(tensors, key=conversions.dot_natural_key):
        groups[conversions.rename_source_key(name, [], converters)[0]].append(name)
    return list(groups.values())
