"""Multimodal checkpoints: their class, their frozen towers and their processor's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import transformers
from torch import nn
from transformers.utils import cached_file

PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
_PROCESSOR_FILES = (
    PROCESSOR_CONFIG,
    IMAGE_PROCESSOR_CONFIG,
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    PROCESSOR_TEMPLATE,
)
_TEXT_ONLY_KEYS = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")
"""How an adapter's keys start if it was trained on the language model's own class."""


def is_multimodal(config: Any) -> bool:
    has_language_model = config.get_text_config() is not config
    return has_language_model and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any, adapter: Path | None) -> Any:
    """The class that loads the whole checkpoint, unless the adapter's keys need another.

    For some families, such as Qwen3.5, `AutoModelForCausalLM` loads only the language model.
    """
    if not is_multimodal(config):
        return transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if causal_class.__name__ in (config.architectures or ()):
        return transformers.AutoModelForCausalLM
    if adapter is not None:
        keys = peft.load_peft_weights(str(adapter), device="cpu")
        if any(key.startswith(_TEXT_ONLY_KEYS) for key in keys):
            return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def towers(model: Any) -> list[str]:
    """The names of what text never reaches: the vision and audio towers and their projectors."""
    if not is_multimodal(model.config) or model.get_decoder() is model:
        return []
    text_modules = (
        model.get_decoder(),
        model.get_input_embeddings(),
        model.get_output_embeddings(),
    )
    return _parts_outside(model, text_modules)


def language_model(model: Any) -> nn.Module:
    """The model's layers without its towers. Fast paths are probed on text, and so only go here."""
    if not towers(model):
        return model
    return nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])


def tower_parameters(model: Any) -> list[nn.Parameter]:
    parts = towers(model)
    return [parameter for name, parameter in model.named_parameters() if is_within(name, parts)]


def _parts_outside(parent: Any, kept: tuple[Any, ...]) -> list[str]:
    names = [name for name, _ in parent.named_parameters(recurse=False)]
    for name, child in parent.named_children():
        if child in kept:
            continue
        if any(module in kept for module in child.modules()):
            names += [f"{name}.{part}" for part in _parts_outside(child, kept)]
        else:
            names.append(name)
    return names


def is_within(name: str, parts: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def freeze_towers(model: Any) -> None:
    for parameter in tower_parameters(model):
        parameter.requires_grad_(False)


def read_processor(
    config: Any, base: str, adapter: Path | None, revision: str | None = None
) -> dict[str, bytes]:
    """The processor's files by name. They are parsed only if a picture comes."""
    if not is_multimodal(config):
        return {}
    has_processor = adapter and any((adapter / name).exists() for name in _PROCESSOR_FILES)
    location = str(adapter) if has_processor else base
    files = {}
    for name in _PROCESSOR_FILES:
        path = cached_file(
            location,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path is not None:
            files[name] = Path(path).read_bytes()
    return files


def processor_template(files: Mapping[str, bytes]) -> str | None:
    """The chat template in the processor's files, which the tokenizer does not read."""
    for name in (PROCESSOR_TEMPLATE, PROCESSOR_CONFIG):
        if name in files and (template := json.loads(files[name]).get("chat_template")):
            return template
    return None
