"""Making transformers' `from_pretrained` give a model whose matrices are deferred.

transformers can shard as it reads, but it cuts the stored tensors before it converts them. That
is wrong for those that it splits, transposes or dequantises by blocks. Here it converts first.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as conversions
from transformers.modeling_utils import load_state_dict

from grpohub.model import deferred

Group = dict[str | None, list[str]]
"""The stored tensors that are converted together, by the converter's pattern that they match."""


@contextmanager
def deferring() -> Iterator[None]:
    """Within it, `from_pretrained` does all but read the matrices."""
    models: Any = transformers.PreTrainedModel
    original = vars(models)["_load_pretrained_model"]
    models._load_pretrained_model = staticmethod(_load_deferred)
    try:
        yield
    finally:
        models._load_pretrained_model = original


def _load_deferred(
    model: Any, state_dict: None, files: Sequence[str], load_config: Any
) -> tuple[Any, None]:
    checkpoint = _Checkpoint(files, copy.deepcopy(model), load_config)
    # A load on the meta device gives each tensor its dtype, and finds what is missing or misshapen.
    report = _convert(model, checkpoint.shapes, load_config, "meta")
    loaded = {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name in checkpoint.readers and name not in report.missing_and_mismatched()
    }
    # transformers compares two tensors that are both stored before it ties them.
    ties = model.all_tied_weights_keys.items()
    compared = {name for pair in ties if set(pair) <= loaded.keys() for name in pair}
    for name, like in loaded.items():
        reader = functools.partial(checkpoint.read, name, like.dtype)
        is_parameter = isinstance(like, nn.Parameter)
        tensor: Any
        if is_parameter and like.is_floating_point() and like.ndim > 1 and name not in compared:
            tensor = deferred.deferred(like, reader)
        else:
            tensor = reader(deferred.ALL_ROWS)
            tensor = nn.Parameter(tensor, like.requires_grad) if is_parameter else tensor
        tensor._is_hf_initialized = True
        _set_tensor(model, name, tensor)
    return report, None


class _Checkpoint:
    """Reads a model's tensors from its files, one at a time.

    A file is mapped anew for each, because the pages of a mapping count as the process's memory.
    """

    def __init__(self, files: Sequence[str], meta_model: Any, load_config: Any) -> None:
        self._meta_model = meta_model
        self._load_config = load_config
        self._file_of: dict[str, str] = {}
        self.shapes: dict[str, Tensor] = {}
        """The stored tensors on the meta device."""
        for file in map(str, files):
            shapes = load_state_dict(file, map_location="meta")
            self.shapes |= shapes
            self._file_of |= dict.fromkeys(shapes, file)
        self.readers: dict[str, deferred.Reader] = {}
        """By the model's own names."""
        for name, group in self._groups().items():
            if None in group:
                self.readers[name] = functools.partial(self._read_stored, group[None][0])
            elif self._stacks_experts(group):
                self.readers[name] = functools.partial(self._read_experts, name, group)
            else:
                for target in self._converted({key: self.shapes[key] for key in _keys(group)}):
                    self.readers[target] = functools.partial(self._read_converted, target, group)

    def read(self, name: str, dtype: torch.dtype, rows: slice) -> Tensor:
        return self.readers[name](rows).to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _groups(self) -> dict[str, Group]:
        """The stored tensors under the model's names, matched as transformers does it."""
        state = self._meta_model.state_dict()
        prefix = self._meta_model.base_model_prefix
        renamings = self._transforms(conversions.WeightRenaming)
        converters = self._transforms(conversions.WeightConverter)
        groups: dict[str, Group] = defaultdict(dict)
        for key in sorted(self.shapes, key=conversions.dot_natural_key):
            name, pattern = conversions.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = conversions.rename_source_key(key, [], [], prefix, state)
            if name in state:
                groups[name].setdefault(pattern, []).append(key)
        return groups

    def _transforms(self, kind: type) -> list[Any]:
        return [t for t in self._load_config.weight_mapping or () if isinstance(t, kind)]

    def _stacks_experts(self, group: Group) -> bool:
        """Whether the converted tensor's row N comes from each pattern's Nth tensor alone."""
        converters = self._transforms(conversions.WeightConverter)
        converter = next(c for c in reversed(converters) if group.keys() & c.source_patterns)
        first, *rest = converter.operations
        stacks = type(first) is conversions.MergeModulelist and first.dim == 0
        return stacks and all(type(op) is conversions.Concatenate and op.dim > 0 for op in rest)

    def _read_stored(self, key: str, rows: slice) -> Tensor:
        tensor = self._mapped([key])[key]
        return tensor[rows] if tensor.ndim else tensor

    def _read_experts(self, name: str, group: Group, rows: slice) -> Tensor:
        whole = self._meta_model.get_parameter(name)
        chosen = [key for keys in group.values() for key in keys[rows]]
        if not chosen:
            return torch.empty(whole[rows].shape)
        _set_tensor(self._meta_model, name, nn.Parameter(whole[rows]))
        try:
            return self._converted(self._mapped(chosen))[name]
        finally:
            _set_tensor(self._meta_model, name, whole)

    def _read_converted(self, name: str, group: Group, rows: slice) -> Tensor:
        tensor = self._converted(self._mapped(_keys(group)))[name]
        return tensor[rows] if tensor.ndim else tensor

    def _mapped(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """Stored tensors as views of their files, of which only the pages in use are read."""
        tensors: dict[str, Tensor] = {}
        for file in {self._file_of[key] for key in keys}:
            in_file = [key for key in keys if self._file_of[key] == file]
            if file.endswith(".safetensors"):
                with safetensors.safe_open(file, "pt") as opened:
                    tensors |= {key: opened.get_tensor(key) for key in in_file}
            else:
                pickled = load_state_dict(file)
                tensors |= {key: pickled[key] for key in in_file}
        return tensors

    def _converted(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors that transformers makes of these."""
        model = self._meta_model
        before = model.state_dict(keep_vars=True)
        device = next(iter(stored.values())).device.type
        report = _convert(model, stored, self._load_config, device)
        if report.conversion_errors and device != "meta":
            raise RuntimeError("\n".join(report.conversion_errors.values()))
        converted = {}
        for name in before.keys() - report.missing_and_mismatched():
            converted[name] = model.get_parameter_or_buffer(name).detach()
            _set_tensor(model, name, before[name])
        return converted


def _convert(model: Any, stored: Mapping[str, Tensor], load_config: Any, device: str) -> Any:
    """Let transformers put the stored tensors into the model, and return its report."""
    on_device = replace(load_config, device_map={"": device})
    report, _ = conversions.convert_and_load_state_dict_in_model(
        model=model, state_dict=dict(stored), load_config=on_device
    )
    return report


def _keys(group: Group) -> list[str]:
    return [key for keys in group.values() for key in keys]


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)
